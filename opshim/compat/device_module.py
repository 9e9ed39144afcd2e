"""Completing `torch.<device type>`, which optimizers, seeding and checkpointing all call."""

import hashlib
import types
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from opshim._base.patches import replace
from opshim.backends.live import Backend
from opshim.compat.device_api import DeviceApi, functions_of
from opshim.devices.skeleton import DeviceModule

# Not `synchronize`: a default that waits for nothing would make timings and shared memory wrong.
_DEFAULTS = (
    *("is_available", "is_initialized", "device_count", "current_device", "set_device", "device"),
    *("empty_cache", "get_amp_supported_dtype", "_is_in_bad_fork", "manual_seed_all"),
    *("get_rng_state", "set_rng_state"),
)


def install(stack: ExitStack, backend: Backend) -> None:
    name = backend.device_type
    if not hasattr(torch, name):
        replace(stack, torch, name, types.ModuleType(f"torch.{name}"))
    module = getattr(torch, name)
    has_generator = hasattr(module, "manual_seed_all") and not backend.spec.shares_cpu_generator
    if has_generator and not hasattr(module, "get_rng_state"):
        state = _StateFromSeeds(module.manual_seed_all)
        for method in ("manual_seed_all", "get_rng_state", "set_rng_state"):
            replace(stack, module, method, getattr(state, method))
    if has_generator and not hasattr(module, "_initialized"):
        # Checkpointing saves the random state only of a device that says so.
        replace(stack, module, "_initialized", True)
    defaults = DeviceModule(name)
    for method in _DEFAULTS:
        if not hasattr(module, method):
            replace(stack, module, method, getattr(defaults, method))
    # Libraries ask these of whichever module `torch.get_device_module` gives them.
    for method, function in functions_of(DeviceApi(backend.device)).items():
        if method != "synchronize" and not hasattr(module, method):
            replace(stack, module, method, function)


class _StateFromSeeds:
    """A random state for a generator that can only be seeded: reading it starts a new stream."""

    def __init__(self, seed_device: Any) -> None:
        self._seed_device = seed_device
        self._seed = torch.initial_seed()

    def manual_seed_all(self, seed: int) -> None:
        self._seed = seed
        self._seed_device(seed)

    def get_rng_state(self, device: Any = None) -> Tensor:
        state = hashlib.sha256(str(self._seed).encode()).digest()[:7]
        self.manual_seed_all(int.from_bytes(state, "little"))
        return torch.tensor(list(state), dtype=torch.uint8, device="cpu")

    def set_rng_state(self, state: Tensor, device: Any = None) -> None:
        self.manual_seed_all(int.from_bytes(bytes(state.tolist()), "little"))
