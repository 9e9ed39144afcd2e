"""Kernels that stand in front of a backend's own, to divert forced, faulty and slow calls."""

from collections.abc import Callable
from contextlib import nullcontext
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import Declined
from opshim._torch.arguments import (
    accelerator_in,
    map_tensors,
    tensors_in,
    with_tensors_for_numbers,
    written_tensors,
)
from opshim._torch.dispatcher import Kernel
from opshim._torch.modes import without_modes
from opshim._torch.ops import Op
from opshim.impls.host import transfer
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
    return Gap(fault.status, fault.reason, avoid=fault.avoid, native=native)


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
    on_host, refusals = _hop(router, op, gap), {}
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


class _Move(torch.autograd.Function):
    """A copy to or from the host that reports its bytes, in backward too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, to: torch.device, count: Callable[[int], None]) -> Tensor:
        ctx.back = tensor.device, count
        before = unreported_bytes()
        with without_modes():
            moved = transfer.to_host(tensor) if to.type == "cpu" else transfer.to_device(tensor, to)
        count(claim_bytes(before))
        return moved

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _Move.apply(grads[0], *ctx.back), None, None


def _hop(router: Router, op: Op, gap: Gap) -> Kernel:
    """The op on the CPU, with autograd following it there and back."""

    def count(copied: int) -> None:
        router.record(op.name(), (), {}, gap, "cpu", copied=copied, calls=0)

    def run(*args: Any, **kwargs: Any) -> Any:
        cpu = torch.device("cpu")
        device = accelerator_in(args, kwargs)
        tensors = {id(t): t for t in tensors_in((*args, *kwargs.values())) if not t.is_cpu}
        hosts = {key: _Move.apply(tensor, cpu, count) for key, tensor in tensors.items()}
        host_args, host_kwargs = map_tensors(lambda t: hosts.get(id(t), t), (args, kwargs))
        result = op(*host_args, **host_kwargs)
        originals = {}
        for tensor in written_tensors(op, args, kwargs):
            if id(tensor) in hosts:
                originals[id(hosts[id(tensor)])] = tensor
                tensor.copy_(_Move.apply(hosts[id(tensor)], device, count))
        return map_tensors(
            lambda t: originals[id(t)] if id(t) in originals else _Move.apply(t, device, count),
            result,
        )

    return run
