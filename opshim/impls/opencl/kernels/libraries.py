"""Kernels for the ops of other libraries, which exist only once that library is imported."""

from collections.abc import Callable

from opshim._torch.ops import Op, lookup
from opshim.impls.opencl.runtime.registry import REGISTERED, F, Function, kernel

_waiting: dict[str, tuple[Function, bool]] = {}


def library_kernel(name: str, replay: bool = True) -> Callable[[F], F]:
    """As `kernel`, for the op of this name."""

    def register(function: F) -> F:
        _waiting[name] = function, replay
        return function

    return register


def newly_defined() -> dict[Op, Function]:
    """Registers the kernels whose ops have appeared since the last call."""
    found = {}
    for name in list(_waiting):
        op = lookup(name)
        # A first look-up is announced, which may lead back here.
        if op is not None and name in _waiting:
            function, replay = _waiting.pop(name)
            kernel(op, replay=replay)(function)
            found[op] = REGISTERED[op]
    return found
