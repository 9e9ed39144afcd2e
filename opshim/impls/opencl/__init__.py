"""The `opencl` route. docs/opencl.md describes its three uses."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opshim._torch.ops import Op
    from opshim.backends.live import Backend


def find(op: Op, backend: Backend, forced: bool) -> Callable[..., Any] | None:
    """A function that serves `op` on the backend's tensors through OpenCL, or raises Declined.

    One that copies the tensors to OpenCL and back has the attribute `staged`.
    """
    if backend.native_route == "opencl":
        from opshim.impls.opencl.registry import table

        # The embedded device has tried its own kernel before the router hears of a gap.
        return table().get(op) if forced else None
    if backend.name == "ocl" and not backend.emulated:
        from opshim.impls.opencl import foreign, guests

        return partial(foreign.run, op) if guests.can_run(op, forced) else None
    from opshim.impls.opencl import staging

    return staging.Staged(op, forced) if forced or staging.is_product(op) else None
