"""`torch.cuda` and `torch.mps`, answered by the chosen device."""

import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from inspect import isfunction
from types import ModuleType
from typing import Any, NoReturn

import torch

from opshim._base.errors import DeviceError
from opshim._base.patches import around, replace, set_variable
from opshim._torch.accelerator import translate_devices
from opshim.compat import accelerator, streams
from opshim.compat.device_api import MPS_COUNTERS, DeviceApi, default_generator, functions_of
from opshim.script import tensor_types
from opshim.script.callers import Caller, by_caller
from opshim.script.redirect import Redirect

#: The modules under each namespace whose public names are served or refused too.
_PARTS = {
    "cuda": (
        *("memory", "random", "streams", "graphs", "graph_annotations"),
        *("nvtx", "profiler", "nccl", "tunable"),
    ),
    "mps": ("event",),
}
#: Names that work with no driver.
_HARMLESS = frozenset(
    {"CudaError", "DeferredCudaCallError", "cudaStatus", "get_arch_list", "get_gencode_flags"}
    | {"range", *tensor_types.NAMES}
    | ({"version"} if hasattr(torch._C, "_nccl_version") else set())
)
#: What to do instead, by words in the refused name.
_WAYS_OUT = {
    ("graph", "export_dot"): accelerator.WITHOUT_GRAPHS,
    ("storage",): "Use `torch.UntypedStorage(size, device=tensor.device)`",
    ("nccl",): "Use `torch.distributed`, whose collectives opshim serves",
    ("mem", "allocator"): "For the memory in use, call `torch.cuda.memory_stats()`",
    ("shader", "metallib"): "Write the op in torch, and add it with `opshim.register`",
}


def install(stack: ExitStack, redirect: Redirect) -> None:
    device, kind = redirect.device, redirect.device.type
    api = DeviceApi(device)
    functions = _functions(device, api)
    # Libraries find the built-in accelerators by themselves. For the rest they are shown CUDA
    # alone, since they meet MPS with workarounds that no other device needs.
    audiences = {
        "cuda": Caller.USER if kind in ("mps", "xpu", "cpu") else Caller.LIBRARY,
        "mps": Caller.USER,
    }
    for namespace, audience in audiences.items():
        if namespace != kind:
            _take_over(stack, namespace, audience, functions, kind)
    if kind != "mps":
        _without_metal_profiler(stack)
    if kind != "cuda":
        if "USE_HUB_KERNELS" not in os.environ:
            # Or Transformers, told of CUDA, downloads CUDA kernels for its layers.
            set_variable(stack, "USE_HUB_KERNELS", "NO")
        tensor_types.install(stack, redirect)
        replace(stack, torch.cuda, "default_generators", (default_generator(api),))
        _generic_names(stack, redirect, api)


def _take_over(
    stack: ExitStack, namespace: str, audience: Caller, functions: dict[str, Any], kind: str
) -> None:
    """Serve or refuse each public name. Torch's own code still gets the truth."""
    top, flags = getattr(torch, namespace), getattr(torch.backends, namespace)
    # A library that is handed the device may synchronise it without asking first.
    least = {"is_available": audience, "is_built": audience, "is_initialized": Caller.USER}

    def serve(owner: ModuleType, name: str, function: Callable[..., Any]) -> None:
        around(stack, owner, name)(partial(by_caller, least.get(name, Caller.LIBRARY), function))

    for name in {"is_available", "is_built"} & vars(flags).keys():
        serve(flags, name, functions[name])
    for owner in filter(None, (top, *(getattr(top, part, None) for part in _PARTS[namespace]))):
        for name in _public_names(owner):
            path = f"{owner.__name__}.{name}"
            if name in _FOR_TORCH_TOO:
                replace(stack, owner, name, functions[name])
            elif path != "torch.cuda.nccl.is_available" and name not in _HARMLESS:
                serve(owner, name, functions.get(name) or partial(_refuse, path, kind))


def _public_names(module: ModuleType) -> list[str]:
    defined = {
        name
        for name, value in vars(module).items()
        if (isfunction(value) or isinstance(value, type))
        and value.__module__ == module.__name__
        and not name.startswith("_")
    }
    names = defined.union(getattr(module, "__all__", ()))
    return sorted(name for name in names if callable(vars(module).get(name)))


def _refuse(path: str, kind: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    namespace = path.split(".")[1]
    ways = (way for words, way in _WAYS_OUT.items() if any(w in path.lower() for w in words))
    way_out = next(
        ways, f'Remove the call, or make it only if `tensor.device.type == "{namespace}"`'
    )
    raise DeviceError(
        f"{path} needs {namespace.upper()} itself, and opshim runs this code on {kind}. {way_out}"
    )


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


#: Torch's own code calls these on the script's behalf.
_FOR_TORCH_TOO = ("Stream", "Event", "device", "range_push", "range_pop", "mark")


def _functions(device: torch.device, api: DeviceApi) -> dict[str, Callable[..., Any]]:
    functions = functions_of(api)
    stream = _constant(streams.Stream(device, api.synchronize))
    groups: dict[tuple[str, ...], Callable[..., Any]] = {
        ("is_available", "is_built", "is_initialized"): _constant(True),
        # Every rank on this machine expects a card of its own.
        ("device_count",): lambda: int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
        ("current_device", "get_sync_debug_mode"): _constant(0),
        ("can_device_access_peer",): _constant(False),
        ("Stream", "current_stream", "default_stream"): stream,
        ("Event",): lambda *args, **kwargs: streams.Event(device, api.synchronize),
        ("device", "device_of", "StreamContext", "profile"): _constant(nullcontext()),
        ("init", "set_device", "ipc_collect", "set_sync_debug_mode"): _constant(None),
        # Marks for NVIDIA's profilers, none of which is listening.
        ("range_push", "range_pop", "range_start", "range_end", "mark"): _constant(0),
        ("start", "stop"): _constant(None),
        # Nothing is pinned.
        ("host_memory_stats", "host_memory_stats_as_nested_dict"): dict,
        ("reset_peak_host_memory_stats", "reset_accumulated_host_memory_stats"): _constant(None),
        ("get_allocator_backend",): _constant("native"),
        ("memory_cached",): api.memory_reserved,
        ("max_memory_cached",): api.max_memory_reserved,
        ("reset_max_memory_allocated", "reset_max_memory_cached"): api.reset_peak_memory_stats,
        ("recommended_max_memory",): lambda: api.mem_get_info()[1],
        ("device_memory_used",): lambda device=None: api.memory_reserved(),
    }
    functions |= {name: function for names, function in groups.items() for name in names}
    return functions | {alias: functions[name] for name, alias in MPS_COUNTERS.items()}


def _without_metal_profiler(stack: ExitStack) -> None:
    for name in _public_names(torch.mps.profiler):
        result = nullcontext() if name in ("profile", "metal_capture") else False
        replace(stack, torch.mps.profiler, name, _constant(result))


def _generic_names(stack: ExitStack, redirect: Redirect, api: DeviceApi) -> None:
    """`torch.accelerator`, `torch.Stream` and the profiler, when they are given "cuda"."""
    device = redirect.device

    def is_foreign(named: Any) -> bool:
        if named is None:
            return device.type == "cpu"  # A CUDA build of torch would start its driver.
        return redirect.type_of(str(named)) != str(named) and not str(named).startswith(device.type)

    streams.install(stack, device, api.synchronize, is_foreign)
    translate_devices(stack, lambda named: device.index or 0 if is_foreign(named) else named)
    if device.type == "cpu" and hasattr(torch, "accelerator"):
        accelerator.answer_for(stack, device, api)

    if device.type == "opencl":

        @around(stack, torch.autograd.profiler.profile, "__init__")
        def profile(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs | {"use_device": redirect.type_of(kwargs.get("use_device"))})
