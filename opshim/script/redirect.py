"""Sending whatever a script puts on some accelerator to the chosen one.

Only the functions that take a device are replaced. A torch function mode would be shorter, but it
slows every op, and it does not follow a script into its threads.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from opshim._base.patches import around, replace
from opshim._torch import dynamo_cuda
from opshim._torch.builtin_functions import device_taking_functions, keep_scriptable
from opshim._torch.function_modes import DeviceContext
from opshim.backends.registry import specs
from opshim.script.callers import Caller, caller_of

_NAMES_OF_DEVICES = (str, torch.device, int)
_ACCELERATORS = frozenset(
    {"cuda", "mps", "xpu", "hip", "hpu", "npu", "mtia", "xla", "privateuseone"}
    | {name for spec in specs().values() for name in (spec.name, spec.device_type, *spec.aliases)}
)


class Redirect:
    """Maps the devices that a script names to `device`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        #: Called whenever an accelerator is named.
        self.listener: Callable[[], None] | None = None
        self._known: dict[Any, Any] = {}

    def __call__(self, named: Any) -> Any:
        """What to pass to torch in place of `named`, which need not be a device at all."""
        if type(named) not in _NAMES_OF_DEVICES:
            return named
        if named not in self._known:
            self._known[named] = self._resolve(named)
        resolved = self._known[named]
        if resolved is None:
            return named
        if self.listener is not None:
            self.listener()
        return resolved

    def type_of(self, device_type: Any) -> Any:
        foreign = isinstance(device_type, str) and device_type.partition(":")[0] in _ACCELERATORS
        return self.device.type if foreign else device_type

    def _resolve(self, named: Any) -> Any:
        own = self.device.type
        kind, _, index = (f"{own}:{named}" if type(named) is int else str(named)).partition(":")
        if kind != own or own == "cpu":
            return self.device if kind in _ACCELERATORS or type(named) is int else None
        # A script that asks for the chosen backend's second device, where there is one, means it.
        count = getattr(getattr(torch, own, None), "device_count", lambda: 1)()
        return named if index.isdigit() and 0 < int(index) < count else self.device


def install(stack: ExitStack, redirect: Redirect) -> None:
    keep_scriptable(stack)
    _factories(stack, redirect)
    _moves(stack, redirect)
    _loading(stack, redirect)
    _device_types(stack, redirect)
    if redirect.device.type != "cuda":
        _cuda_methods(stack, redirect)
    if redirect.device.type == "opencl":
        dynamo_cuda.follow_redirect(stack, redirect.device)


def _factories(stack: ExitStack, redirect: Redirect) -> None:
    pins = redirect.device.type in ("cuda", "xpu")

    def factory(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = redirect(kwargs["device"])
        if "pin_memory" in kwargs and not pins:
            del kwargs["pin_memory"]
        return original(*args, **kwargs)

    for owner, name in device_taking_functions():
        around(stack, owner, name)(factory)

    @around(stack, torch, "Generator")
    def generator(original: Callable[..., Any], device: Any = "cpu") -> Any:
        return original(redirect(device))

    @around(stack, DeviceContext, "__init__")
    def by_default(original: Callable[..., Any], self: Any, device: Any) -> None:
        original(self, redirect(device))


def _moves(stack: ExitStack, redirect: Redirect) -> None:
    @around(stack, Tensor, "to")
    @around(stack, nn.Module, "to")
    def to(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        if args:
            return original(self, redirect(args[0]), *args[1:], **kwargs)
        if "device" in kwargs:
            kwargs["device"] = redirect(kwargs["device"])
        return original(self, **kwargs)


def add_move_method(stack: ExitStack, redirect: Redirect, name: str) -> None:
    """Make `tensor.<name>()` and `module.<name>()` move to the chosen device."""

    def move(self: Any, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
        return self.to(redirect.device, non_blocking=non_blocking, **kwargs)

    move.__name__ = name
    replace(stack, Tensor, name, move)
    replace(stack, nn.Module, name, move)


def _cuda_methods(stack: ExitStack, redirect: Redirect) -> None:
    add_move_method(stack, redirect, "cuda")

    @around(stack, torch.UntypedStorage, "cuda")
    def move_storage(_: Any, storage: Any, *args: Any, **kwargs: Any) -> Any:
        # As in `map_location=lambda storage, location: storage.cuda(0)`.
        return torch.serialization.default_restore_location(storage, str(redirect.device))

    truth, kind = Tensor.is_cuda, redirect.device.type

    def is_cuda(self: Tensor) -> bool:
        # Old scripts say `if x.is_cuda: mask = mask.cuda()`.
        if caller_of(sys._getframe(1)) is Caller.USER and self.device.type == kind != "cpu":
            return True
        return truth.__get__(self)  # type: ignore[attr-defined]

    replace(stack, Tensor, "is_cuda", property(is_cuda))


def _loading(stack: ExitStack, redirect: Redirect) -> None:
    # Every form of `map_location` ends here, and so does the device saved in a checkpoint.
    @around(stack, torch.serialization, "default_restore_location")
    def restore(original: Callable[..., Any], storage: Any, location: Any) -> Any:
        return original(storage, str(redirect(location)))

    @around(stack, torch, "load")
    def load(
        original: Callable[..., Any], f: Any, map_location: Any = None, *a: Any, **k: Any
    ) -> Any:
        return original(f, redirect(map_location), *a, **k)

    @around(stack, torch.jit, "load")
    def load_script(
        original: Callable[..., Any], f: Any, map_location: Any = None, *a: Any, **k: Any
    ) -> Any:
        if redirect(map_location) != redirect.device:
            return original(f, map_location, *a, **k)
        return original(f, "cpu", *a, **k).to(redirect.device)


def _device_types(stack: ExitStack, redirect: Redirect) -> None:
    def retype(owner: Any, name: str, keyword: str, position: int, implied: bool) -> None:
        """Redirect the device type among a function's arguments. If `implied`, none means CUDA."""

        @around(stack, owner, name)
        def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if len(args) > position:
                args = (*args[:position], redirect.type_of(args[position]), *args[position + 1 :])
            elif keyword in kwargs or implied:
                kwargs[keyword] = redirect.type_of(kwargs.get(keyword, "cuda"))
            return original(*args, **kwargs)

    retype(torch.autocast, "__init__", "device_type", 1, implied=False)
    retype(torch.amp.GradScaler, "__init__", "device", 1, implied=True)
    retype(torch.amp, "custom_fwd", "device_type", 1, implied=False)
    retype(torch.amp, "custom_bwd", "device_type", 1, implied=False)
    retype(torch, "is_autocast_enabled", "device_type", 0, implied=True)
    retype(torch, "get_autocast_dtype", "device_type", 0, implied=False)
    if redirect.device.type != "cpu":
        retype(torch.random, "fork_rng", "device_type", 4, implied=True)
