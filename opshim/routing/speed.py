"""Calls that the backend could serve, but that its profile says opshim's kernels serve faster."""

import logging
from functools import cache
from time import perf_counter
from typing import Any

from opshim._base.errors import Declined
from opshim._torch.arguments import accelerator_in
from opshim._torch.dispatcher import IMPLICIT, Kernel, composite_kernel, has_kernel
from opshim._torch.modes import without_autograd_or_autocast, without_torch_function
from opshim._torch.ops import Op, lookup
from opshim.backends.live import Backend
from opshim.impls import custom, opencl
from opshim.report import schema
from opshim.routing.gaps import Args, Gap, Kwargs
from opshim.routing.router import Router
from opshim.routing.state import serving, state

_log = logging.getLogger(__name__)
_FOR_SPEED = Gap("native", schema.FOR_SPEED)


def is_slow(router: Router, op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Whether a rule covers this call, on a platform where it holds, and `force=` leaves it be."""
    for rule, matches in router.slow.get(op, ()):
        if matches(args, kwargs):
            forced = router.options.forced_route
            if router.options.force and (forced(op) or forced(router.backend.kernel_of(op))):
                return False
            if opencl.shared_platform(accelerator_in(args, kwargs)) in rule.platforms:
                return True
    return False


def serve_faster(
    router: Router, op: Op, native: Kernel, args: Args, kwargs: Kwargs, row: Op | None = None
) -> Any:
    """Serve a slow call by opshim's kernels. Whatever they decline is still the backend's."""
    way, function = _way(op, router.backend)
    if function is None or (way == "decomposition" and way not in router.options.routes):
        return native(*args, **kwargs)
    if way == "fused":
        return function(*args, **kwargs)  # `serve_part` counts its parts under this op's name.
    outer, seconds = state.serving, 0.0
    if way == "decomposition":
        result = function(*args, **kwargs)  # Its parts have rows of their own, with the time.
    else:
        started = perf_counter()
        try:
            with serving(op, way), without_autograd_or_autocast(), without_torch_function():
                result = function(*args, **kwargs)
        except Declined as reason:
            _log.debug("%s was declined by the faster kernel: %s", op._name, reason)
            return native(*args, **kwargs)
        seconds = perf_counter() - started
    # A step of opshim's own routes is no call of the model's.
    if not outer or outer[-1][1] == "custom":
        router.record(row or op, args, kwargs, _FOR_SPEED, way, seconds)
    return result


def fused_op_of(router: Router, op: Op) -> Op | None:
    """The slow op that this one is a part of. The backend lacks it, but only opshim asks for it."""
    name = opencl.PART_OF.get(op._name)
    whole = lookup(name) if name and not custom.find(op) else None
    return whole if whole in router.slow else None


def serve_part(router: Router, op: Op, whole: Op, args: Args, kwargs: Kwargs) -> Any:
    def as_a_gap(*args: Any, **kwargs: Any) -> Any:
        return router.serve(op, args, kwargs, Gap("missing"))

    return serve_faster(router, op, as_a_gap, args, kwargs, row=whole)


@cache
def _way(op: Op, backend: Backend) -> tuple[str, Kernel | None]:
    if not has_kernel(op.name(), IMPLICIT):
        return "opencl", opencl.find(op, backend, forced=False)
    # It has no derivative of its own, so whatever serves it must be made of differentiable ops.
    fused = opencl.fused(op)
    return ("fused", fused) if fused else ("decomposition", composite_kernel(op))
