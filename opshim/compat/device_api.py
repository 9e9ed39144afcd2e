"""The functions of `torch.cuda`, answered for another device.

A backend's own function is used wherever it has one. `torch.<device type>`, `torch.accelerator`
and, for a redirected script, `torch.cuda` and `torch.mps` all take their answers from here.
"""

import secrets
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from opshim.backends import live
from opshim.backends.spec import BackendSpec
from opshim.devices import host_memory

# A card with float16, and without the flash attention that libraries would load CUDA kernels for.
_CAPABILITY = (7, 0)
_ASSUMED_MEMORY = 8 * 2**30
_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
)
#: The functions that read one number of `memory_stats()`.
_COUNTERS = {
    "memory_allocated": "allocated_bytes.all.current",
    "max_memory_allocated": "allocated_bytes.all.peak",
    "memory_reserved": "reserved_bytes.all.current",
    "max_memory_reserved": "reserved_bytes.all.peak",
}
#: What `torch.mps` calls two of them.
MPS_COUNTERS = {
    "memory_allocated": "current_allocated_memory",
    "memory_reserved": "driver_allocated_memory",
}


class DeviceApi:
    """Each public method is named as in `torch.cuda`. A `device` argument means the one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._backend = None if device.type == "cpu" else live.backend_of(device)
        # An emulated device has the host's memory, whichever backend it stands for.
        self._spec = (
            self._backend.spec
            if self._backend and not self._backend.emulated
            else BackendSpec(device.type)
        )
        # A copy, since these very methods may be added to the module.
        module = getattr(torch, device.type, None)  # Some backends give a class for it.
        names = {*dir(module), *dir(type(module))}
        self._functions = {
            name: getattr(module, name)
            for name in names
            if name[0] != "_" and hasattr(module, name)
        }
        self._fraction = 1.0

    def _own(self, name: str, *args: Any, otherwise: Callable[[], Any] = lambda: None) -> Any:
        return self._functions[name](*args) if name in self._functions else otherwise()

    def synchronize(self, device: Any = None) -> None:
        self._own("synchronize")

    def get_device_name(self, device: Any = None) -> str:
        return (self._backend and self._backend.device_name) or str(self._device)

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return _CAPABILITY

    def get_device_properties(self, device: Any = None) -> SimpleNamespace:
        return SimpleNamespace(
            name=self.get_device_name(),
            total_memory=self.mem_get_info()[1],
            major=_CAPABILITY[0],
            minor=_CAPABILITY[1],
            multi_processor_count=self._own("compute_units", otherwise=lambda: 1),
        )

    # Dtypes

    def supported_dtypes(self) -> set[torch.dtype]:
        """Those that the device itself computes in. The others take another route."""
        profile = self._backend and self._backend.profile
        lacking = {getattr(torch, n, None) for n in (profile.unsupported_dtypes if profile else ())}
        return self._own("supported_dtypes", otherwise=lambda: set(_DTYPES) - lacking)

    def is_bf16_supported(self, including_emulation: bool = True) -> bool:
        if not including_emulation:
            return torch.bfloat16 in self.supported_dtypes()
        # What counts is that autocast accepts it. A patch keeps the results right.
        return torch.bfloat16 in self._own("get_amp_supported_dtype", otherwise=lambda: _DTYPES)

    def is_tf32_supported(self) -> bool:
        """TF32 only permits less precision, so float32 always honours it."""
        return True

    # Memory

    def mem_get_info(self, device: Any = None) -> tuple[int, int]:
        if self._backend is None:
            return host_memory.free_and_total()
        told = self._spec.free_and_total_memory(self._device.index or 0)
        return told or self._own("mem_get_info", otherwise=self._memory_from_total)

    def _memory_from_total(self) -> tuple[int, int]:
        total = self._own("recommended_max_memory")
        if total is None:
            total = _ASSUMED_MEMORY
            warnings.warn(
                f"{self.get_device_name()} does not report its memory, so opshim assumes 8 GiB",
                stacklevel=1,  # Shown once, whoever asks.
            )
        return max(total - self.memory_reserved(), 0), total

    def memory_stats(self, device: Any = None) -> dict[str, int]:
        """A statistic that the backend does not keep reads as zero."""
        stats = defaultdict(int, self._own("memory_stats", otherwise=dict))
        stats.update({key: self._counter(name) for name, key in _COUNTERS.items()})
        if counts := self._own("allocation_counts"):
            current, ever = counts
            for part, count in (
                ("current", current),
                ("allocated", ever),
                ("freed", ever - current),
            ):
                stats[f"allocation.all.{part}"] = stats[f"active.all.{part}"] = count
        for part in ("current", "peak"):
            stats.setdefault(f"active_bytes.all.{part}", stats[f"allocated_bytes.all.{part}"])
        return stats

    def memory_stats_as_nested_dict(self, device: Any = None) -> dict[str, Any]:
        nested: dict[str, Any] = {}
        for key, value in self.memory_stats().items():
            *parents, leaf = key.split(".")
            level = nested
            for parent in parents:
                level = level.setdefault(parent, {})
            level[leaf] = value
        return nested

    def memory_summary(self, device: Any = None, abbreviated: bool = False) -> str:
        lines = [f"{key:32}{value:>20,}" for key, value in sorted(self.memory_stats().items())]
        return "\n".join([f"Memory of {self.get_device_name()}", *lines])

    def _counter(self, name: str) -> int:
        for known in (name, MPS_COUNTERS.get(name)):
            if known in self._functions:
                return self._functions[known]()
        # The least that it can be: a peak is at least the present, and a pool its contents.
        if name.startswith("max_"):
            return self._counter(name.removeprefix("max_"))
        if name == "memory_reserved":
            return self._counter("memory_allocated")
        return self._spec.allocated_memory(self._device.index or 0)

    def memory_allocated(self, device: Any = None) -> int:
        return self._counter("memory_allocated")

    def max_memory_allocated(self, device: Any = None) -> int:
        return self._counter("max_memory_allocated")

    def memory_reserved(self, device: Any = None) -> int:
        return self._counter("memory_reserved")

    def max_memory_reserved(self, device: Any = None) -> int:
        return self._counter("max_memory_reserved")

    def reset_peak_memory_stats(self, device: Any = None) -> None:
        self._own("reset_peak_memory_stats")

    def reset_accumulated_memory_stats(self, device: Any = None) -> None:
        self._own("reset_accumulated_memory_stats")

    def empty_cache(self) -> None:
        self._own("empty_cache")

    def set_per_process_memory_fraction(self, fraction: float, device: Any = None) -> None:
        self._own("set_per_process_memory_fraction", fraction)
        self._fraction = fraction

    def get_per_process_memory_fraction(self, device: Any = None) -> float:
        return self._own("get_per_process_memory_fraction", otherwise=lambda: self._fraction)

    # Random numbers. A device with no generator of its own draws from the CPU's.

    def manual_seed(self, seed: int) -> None:
        name = "manual_seed_all" if "manual_seed_all" in self._functions else "manual_seed"
        self._own(name, int(seed), otherwise=lambda: torch.default_generator.manual_seed(int(seed)))

    manual_seed_all = manual_seed

    def seed(self) -> None:
        self.manual_seed(secrets.randbits(63))

    seed_all = seed

    def initial_seed(self) -> int:
        return self._own("initial_seed", otherwise=torch.initial_seed)

    def get_rng_state(self, device: Any = None) -> Tensor:
        return self._own("get_rng_state", otherwise=torch.get_rng_state)

    def set_rng_state(self, new_state: Tensor, device: Any = None) -> None:
        self._own("set_rng_state", new_state, otherwise=lambda: torch.set_rng_state(new_state))

    def get_rng_state_all(self) -> list[Tensor]:
        return [self.get_rng_state()]

    def set_rng_state_all(self, new_states: Any) -> None:
        for state in list(new_states)[:1]:
            self.set_rng_state(state)

    # Streams. All work goes to one queue, in order.

    def set_stream(self, stream: Any) -> None:
        pass

    def stream(self, stream: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def is_current_stream_capturing(self) -> bool:
        return False


def functions_of(api: DeviceApi) -> dict[str, Callable[..., Any]]:
    return {name: getattr(api, name) for name in vars(DeviceApi) if not name.startswith("_")}


def default_generator(api: DeviceApi) -> SimpleNamespace:
    """The device's random state, with the methods of a `torch.Generator`."""
    return SimpleNamespace(
        initial_seed=api.initial_seed,
        manual_seed=api.manual_seed,
        seed=api.seed,
        get_state=api.get_rng_state,
        set_state=api.set_rng_state,
    )
