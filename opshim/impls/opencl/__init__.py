"""The `opencl` route. docs/opencl.md describes its three uses."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opshim._torch.ops import Op
    from opshim.backends.live import Backend


def find(op: Op, backend: Backend, forced: bool) -> Callable[..., Any] | None:
    """A function that serves `op` on the backend's tensors through OpenCL, or raises Declined."""
    if backend.native_route == "opencl":
        from opshim.impls.opencl.registry import table

        # The embedded device has tried its own kernel before the router hears of a gap.
        return table().get(op) if forced else None
    return None
