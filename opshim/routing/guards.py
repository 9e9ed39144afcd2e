"""Kernels that stand in front of a backend's own, to divert forced, faulty and slow calls."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import Declined
from opshim._torch.arguments import tensors_in, with_tensors_for_numbers
from opshim._torch.dispatcher import Kernel
from opshim._torch.modes import without_modes
from opshim._torch.ops import Op
from opshim.impls.host import differentiable
from opshim.routing import speed
from opshim.routing.gaps import Args, Gap, Kwargs
from opshim.routing.rescue import Rescuer
from opshim.routing.router import Router, traced
from opshim.routing.routes import selectable
from opshim.routing.state import claim_bytes, serving, state, unreported_bytes

_MISSING = Gap("missing")


def gap_of(router: Router, op: Op, native: Kernel, args: Args, kwargs: Kwargs) -> Gap | None:
    """Why this call must not reach the backend's kernel, if it must not."""
    route = router.forced_route(op)
    fault = router.fault_for(op, args, kwargs)
    if route is not None:
        if fault is not None:
            return Gap(fault.status, fault.reason, route)
        is_missing = router.backend.is_missing(router.backend.kernel_of(op))
        return Gap("missing" if is_missing else "native", "forced", route)
    if fault is None:
        return None
    # Contiguous copies can only cure a fault that depends on the layout.
    by_layout = any(c.contiguous is False or c.offset or c.unaligned for c in fault.when)
    return Gap(fault.status, fault.reason, avoid=fault.avoid, native=native if by_layout else None)


def missing(router: Router, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """For an op that the backend has no kernel for."""
    args, gap = with_tensors_for_numbers(op, args), _MISSING
    if router.options.force and (route := router.forced_route(op)):
        gap = Gap("missing", "forced", route)
    elif (fault := router.fault_for(op, args, kwargs)) and {*fault.avoid} - {"native"}:
        gap = Gap(fault.status, fault.reason, avoid=fault.avoid)  # A route's own fault.
    elif router.slow and (whole := speed.fused_op_of(router, op)):
        return speed.serve_part(router, op, whole, args, kwargs)
    return router.serve(op, args, kwargs, gap)


def below_autograd(router: Router, op: Op, native: Kernel, args: Args, kwargs: Kwargs) -> Any:
    gap = gap_of(router, op, native, args, kwargs)
    if gap is not None:
        return router.serve(op, args, kwargs, gap)
    if speed.is_slow(router, op, args, kwargs):
        return speed.serve_faster(router, op, native, args, kwargs)
    if traced.call is not None or state.serving:
        return native(*args, **kwargs)
    # No mode is watching, and this op is known to be frail.
    rescuer = router.helper(Rescuer)
    return rescuer.call(op, rescuer.history(op), native, args, kwargs)


def above_autograd(router: Router, op: Op, native: Kernel, args: Args, kwargs: Kwargs) -> Any:
    """For an op with no derivative of its own: whatever serves it must be differentiable."""
    gap = gap_of(router, op, native, args, kwargs)
    if gap is not None:
        return serve_above_autograd(router, op, gap, args, kwargs)
    if speed.is_slow(router, op, args, kwargs):
        return speed.serve_faster(router, op, native, args, kwargs)
    return native(*args, **kwargs)


def serve_above_autograd(router: Router, op: Op, gap: Gap, args: Args, kwargs: Kwargs) -> Any:
    tensors = tensors_in((*args, *kwargs.values()))
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        with without_modes():
            return router.serve(op, args, kwargs, gap)
    allowed = {gap.route} if gap.route else router.options.routes - set(gap.avoid)
    on_host, refusals = _on_the_host(router, op, gap), {}
    for name, route in selectable().items():
        try:
            function = route.differentiable(op, on_host) if name in allowed else None
        except Declined as reason:
            function, refusals[name] = None, str(reason)
        if function is not None:
            started = perf_counter()
            with serving(op, name) if name == "custom" else nullcontext():
                result = function(*args, **kwargs)
            router.record(op, args, kwargs, gap, name, perf_counter() - started)
            return result
    raise router.refuse(op, args, kwargs, gap, refusals)


def _on_the_host(router: Router, op: Op, gap: Gap) -> Kernel:
    """The op on the CPU, with autograd following it there and back."""

    @contextmanager
    def reporting() -> Iterator[None]:
        before = unreported_bytes()
        yield
        router.record(op.name(), (), {}, gap, "cpu", copied=claim_bytes(before), calls=0)

    def move(tensor: Tensor, to: torch.device) -> Tensor:
        return differentiable.Transfer.apply(tensor, to, reporting)

    return lambda *args, **kwargs: differentiable.run(op, args, kwargs, move)
