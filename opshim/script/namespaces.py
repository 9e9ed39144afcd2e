"""`torch.cuda` and `torch.mps`, answered by the chosen device."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from sys import _getframe
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from opshim._base.patches import around, record, replace
from opshim.backends.registry import built_in
from opshim.script.callers import Caller, by_caller, caller_of
from opshim.script.redirect import Redirect

# Defaults for what few backends report: a card with float16, but no TF32 or flash attention.
_CAPABILITY = (7, 0)
_MEMORY = 8 * 2**30

_TENSOR_TYPES = (
    *("BoolTensor", "ByteTensor", "CharTensor", "ShortTensor", "IntTensor", "LongTensor"),
    *("BFloat16Tensor", "HalfTensor", "FloatTensor", "DoubleTensor"),
)


def install(stack: ExitStack, redirect: Redirect, device_name: str) -> None:
    kind = redirect.device.type
    functions = _functions(redirect.device, device_name)
    # Libraries find the built-in accelerators by themselves. For the rest they are shown CUDA
    # alone, since they meet MPS with workarounds that no other device needs.
    audiences = {
        "cuda": Caller.USER if kind in ("mps", "xpu", "cpu") else Caller.LIBRARY,
        "mps": Caller.USER,
    }
    for namespace, audience in audiences.items():
        if namespace == kind:
            continue
        owners = [getattr(torch, namespace), getattr(torch.backends, namespace)]
        for owner in owners + ([torch.cuda.random, torch.cuda.memory] * (namespace == "cuda")):
            for name in functions.keys() & vars(owner).keys():
                # A library that is handed the device may synchronise it without asking first.
                least = audience if name in ("is_available", "is_built") else Caller.LIBRARY
                around(stack, owner, name)(partial(by_caller, least, functions[name]))
    accelerator = getattr(torch, "accelerator", None)
    if kind not in (*built_in(), "cpu") and hasattr(accelerator, "get_memory_info"):
        # It raises for these backends, and `device_map="auto"` would then choose the CPU.
        replace(stack, accelerator, "get_memory_info", functions["mem_get_info"])
    if kind != "cuda":
        if "USE_HUB_KERNELS" not in os.environ:
            # Or Transformers, told of CUDA, downloads CUDA kernels for its layers.
            os.environ["USE_HUB_KERNELS"] = "NO"
            record(stack, "$USE_HUB_KERNELS", os.environ.pop, "USE_HUB_KERNELS", None)
        _classes(stack, functions["synchronize"])
        _tensor_types(stack, redirect)
        for name in ("range_push", "range_pop", "mark"):
            replace(stack, torch.cuda.nvtx, name, _constant(0))


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _functions(device: torch.device, device_name: str) -> dict[str, Callable[..., Any]]:
    module = getattr(torch, device.type, None)

    def own(name: str, default: Any, passed: int = 0) -> Callable[..., Any]:
        """The backend's function of this name, given the first arguments but no CUDA device."""
        if not hasattr(module, name):
            return _constant(default)
        return lambda *args, **kwargs: getattr(module, name)(*(*args, *kwargs.values())[:passed])

    properties = SimpleNamespace(
        name=device_name,
        total_memory=_MEMORY,
        major=_CAPABILITY[0],
        minor=_CAPABILITY[1],
        multi_processor_count=1,
    )
    get_state = own("get_rng_state", torch.zeros(0, dtype=torch.uint8))
    set_state = own("set_rng_state", None, passed=1)
    functions: dict[str, Callable[..., Any]] = {
        "is_available": _constant(True),
        "is_built": _constant(True),
        # Every rank on this machine expects a card of its own.
        "device_count": lambda: int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
        "current_device": _constant(0),
        "get_device_name": _constant(device_name),
        "get_device_capability": _constant(_CAPABILITY),
        "get_device_properties": _constant(properties),
        "mem_get_info": own("mem_get_info", (_MEMORY, _MEMORY)),
        "memory_stats": lambda device=None: defaultdict(int),
        "memory_summary": _constant(""),
        "is_bf16_supported": own("is_bf16_supported", False),
        "is_current_stream_capturing": _constant(False),
        "synchronize": own("synchronize", None),
        "empty_cache": own("empty_cache", None),
        "manual_seed": own("manual_seed_all", None, passed=1),
        "manual_seed_all": own("manual_seed_all", None, passed=1),
        "get_rng_state": get_state,
        "set_rng_state": set_state,
        "get_rng_state_all": lambda: [get_state()],
        "set_rng_state_all": lambda states: set_state(states[0]),
        "stream": _constant(contextlib.nullcontext()),
    }
    for name in ("current_stream", "default_stream"):
        functions[name] = _constant(_Stream(functions["synchronize"]))
    for name in ("init", "set_device", "set_stream", "ipc_collect", "reset_peak_memory_stats"):
        functions[name] = _constant(None)
    for name in ("reset_max_memory_allocated", "set_per_process_memory_fraction"):
        functions[name] = _constant(None)
    for name in ("memory_allocated", "memory_reserved", "memory_cached"):
        functions[name], functions[f"max_{name}"] = own(name, 0), own(f"max_{name}", 0)
    for name in ("current_allocated_memory", "driver_allocated_memory"):
        functions[name] = functions["memory_allocated"]
    return functions


class _Stream:
    """The one queue that all work goes to, which leaves nothing to wait for."""

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self.synchronize = synchronize

    def wait_stream(self, stream: Any) -> None:
        pass

    def wait_event(self, event: Any) -> None:
        pass


class _Event:
    """A point in time, taken once the device has finished its work."""

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self.synchronize = synchronize
        self._time = 0.0

    def record(self, stream: Any = None) -> None:
        self.synchronize()
        self._time = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "_Event") -> float:
        return 1000 * (end_event._time - self._time)


def _classes(stack: ExitStack, synchronize: Callable[[], None]) -> None:
    replace(stack, torch.cuda, "Event", lambda *args, **kwargs: _Event(synchronize))
    replace(stack, torch.cuda, "Stream", lambda *args, **kwargs: _Stream(synchronize))
    replace(stack, torch.cuda, "device", _constant(contextlib.nullcontext()))

    @around(stack, Tensor, "record_stream")
    def record_stream(original: Callable[..., Any], self: Tensor, stream: Any) -> None:
        if not isinstance(stream, _Stream):
            original(self, stream)


def _tensor_types(stack: ExitStack, redirect: Redirect) -> None:
    """`torch.cuda.FloatTensor` and its kin, as constructors and as arguments."""
    dtypes: dict[Any, torch.dtype] = {}

    def tensor_type(name: str, dtype: torch.dtype) -> type:
        class Meta(type):
            def __call__(cls, *args: Any, device: Any = None) -> Tensor:
                if args and isinstance(args[0], Tensor):
                    return args[0].to(redirect.device, dtype)
                return getattr(torch, name)(*args).to(redirect.device)

            def __instancecheck__(cls, value: Any) -> bool:
                return (
                    caller_of(_getframe(1)) > Caller.TORCH
                    and isinstance(value, Tensor)
                    and (value.dtype, value.device.type) == (dtype, redirect.device.type)
                )

        return Meta(name, (), {"__module__": "torch.cuda", "dtype": dtype, "is_cuda": True})

    for name in _TENSOR_TYPES:
        dtype = getattr(torch, name).dtype
        replace(stack, torch.cuda, name, tensor_type(name, dtype))
        dtypes[getattr(torch.cuda, name)] = dtypes[f"torch.cuda.{name}"] = dtype

    @around(stack, Tensor, "type")
    def cast(
        original: Callable[..., Any], self: Tensor, dtype: Any = None, *a: Any, **k: Any
    ) -> Any:
        if dtype in dtypes:
            return self.to(redirect.device, dtypes[dtype])
        return original(self, dtype, *a, **k)

    @around(stack, torch, "set_default_tensor_type")
    def set_default_tensor_type(original: Callable[..., Any], t: Any) -> None:
        if t in dtypes:
            torch.set_default_dtype(dtypes[t])
            torch.set_default_device(redirect.device)
        else:
            original(t)
