"""Kernels that stand in front of a backend's own, to divert forced, faulty and slow calls."""

from collections.abc import Callable
from contextlib import nullcontext
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from opshim._torch.arguments import accelerator_in, map_tensors, tensors_in, written_tensors
from opshim._torch.dispatcher import IMPLICIT, Kernel, composite_kernel, has_kernel
from opshim._torch.modes import without_modes
from opshim._torch.ops import Op
from opshim._torch.schema import describe
from opshim.impls import custom, decompositions
from opshim.impls.host import transfer
from opshim.routing import speed
from opshim.routing.rescue import Rescuer
from opshim.routing.router import Args, Gap, Kwargs, Router, inside_custom, traced
from opshim.routing.state import claim_bytes, serving, state, unreported_bytes


def gap_of(router: Router, op: Op, native: Kernel, args: Args, kwargs: Kwargs) -> Gap | None:
    """Why this call must not reach the backend's kernel, if it must not."""
    route = router.forced_route(op)
    fault = router.fault_for(op, args, kwargs)
    if route is not None:
        if fault is not None:
            return Gap(fault.status, fault.reason, route)
        missing = router.backend.is_missing(router.backend.kernel_of(op))
        return Gap("missing" if missing else "native", "forced", route)
    if fault is None:
        return None
    return Gap(fault.status, fault.reason, avoid=fault.avoid, native=native)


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
    composite = composite_kernel(op) if has_kernel(op.name(), IMPLICIT) else None
    schema = describe(op)
    routes: dict[str, Kernel | None] = {
        "custom": None if inside_custom(op) else custom.find(op),
        "decomposition": decompositions.above_autograd(op) or composite,
        "cpu": None if schema.is_view or schema.is_inplace_view else _hop(router, op, gap),
    }
    for route, function in routes.items():
        if route in allowed and function is not None:
            started = perf_counter()
            with serving(op, route) if route == "custom" else nullcontext():
                result = function(*args, **kwargs)
            router.record(op, args, kwargs, gap, route, perf_counter() - started, 0)
            return result
    raise router.refuse(op, args, kwargs, gap, {"opencl": "its kernels are not differentiable"})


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
        router.recorder.add(op, gap.status, "cpu", bytes_copied=copied, reason=gap.reason, calls=0)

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
