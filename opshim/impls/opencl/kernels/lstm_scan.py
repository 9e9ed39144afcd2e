"""An LSTM's walk through time as one op each way, so that a whole sequence is one plan.

The ops have CPU kernels too, to be verified against and to fall back to.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from opshim._torch.autocast import outside_autocast
from opshim.impls.decompositions import recurrent as reference
from opshim.impls.opencl.kernels._checks import expect, expect_floats
from opshim.impls.opencl.runtime.api import aten, empty, kernel, program

_library = torch.library.Library("opshim", "FRAGMENT")
# `gates` is the input's share of each step's gates. The results are each step's h, c and workspace.
_library.define(
    "lstm_scan(Tensor gates, Tensor h, Tensor c, Tensor weight) -> (Tensor, Tensor, Tensor)"
)
# The results are the gradients of `gates`, `h` and `c`.
_library.define(
    "lstm_scan_backward(Tensor grad_hs, Tensor grad_c, Tensor c, Tensor weight, Tensor cs, "
    "Tensor kept) -> (Tensor, Tensor, Tensor)"
)
_FORWARD = torch.ops.opshim.lstm_scan.default
_BACKWARD = torch.ops.opshim.lstm_scan_backward.default


def _by_steps(gates: Tensor, h: Tensor, c: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    cell = reference.lstm_cell if gates.is_cpu else aten._thnn_fused_lstm_cell.default
    steps = []
    for step in gates.unbind():
        h, c, kept = cell(step, h @ weight.t(), c)
        steps.append((h, c, kept))
    return tuple(map(torch.stack, zip(*steps, strict=True)))


def _backward_by_steps(
    grad_hs: Tensor, grad_c: Any, c: Tensor, weight: Tensor, cs: Tensor, kept: Tensor
) -> tuple[Tensor, ...]:
    grad_h, steps = torch.zeros_like(c), []
    for t in reversed(range(len(cs))):
        grad_gates, grad_c, _ = reference.lstm_cell_backward(
            grad_hs[t] + grad_h, grad_c, cs[t - 1] if t else c, cs[t], kept[t], False
        )
        assert grad_gates is not None
        grad_h = grad_gates @ weight
        steps.append(grad_gates)
    return torch.stack(steps[::-1]), grad_h, grad_c


_library.impl(_FORWARD, _by_steps, "CPU")
_library.impl(_BACKWARD, _backward_by_steps, "CPU")


def _sizes(gates: Tensor, weight: Tensor, states: list[Tensor], runs: list[Tensor]) -> list[int]:
    expect_floats(gates, weight, *states, *runs)
    expect(gates.dim() == 3 and gates.numel(), "a sequence of batches")
    length, rows, width = *gates.shape[:2], gates.shape[2] // 4
    shapes = [weight.shape, *(t.shape for t in states + runs)]
    wanted = [(gates.shape[2], width), *[(rows, width)] * len(states)]
    expect(shapes == wanted + [(length, rows, width)] * len(runs), "an LSTM's shapes")
    expect(gates.shape[2] == 4 * width, "four gates")
    return [length, rows, width]


@kernel(_FORWARD)
def scan(gates: Tensor, h: Tensor, c: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    length, rows, width = _sizes(gates, weight, [h, c], [])
    hs, cs, kept = (empty((length, rows, n * width), gates.dtype) for n in (1, 1, 4))
    gates, c, count = gates.contiguous(), c.contiguous(), rows * width
    recurrent = weight.t().contiguous() if length > 8 else weight.t()
    cells = program("kernels/recurrent.cl", T=gates.dtype)
    for t in range(length):
        results = hs[t], cs[t], kept[t]
        cells.each("lstm", count, *results, gates[t], h @ recurrent, c, None, None, count, width)
        h, c, _ = results
    return hs, cs, kept


@kernel(_BACKWARD)
def scan_backward(
    grad_hs: Tensor, grad_c: Tensor, c: Tensor, weight: Tensor, cs: Tensor, kept: Tensor
) -> tuple[Tensor, ...]:
    length, rows, width = _sizes(kept, weight, [grad_c, c], [grad_hs, cs])
    grad_c, c, cs, kept = (t.contiguous() for t in (grad_c, c, cs, kept))
    grad_gates, grad_h, count = empty(kept.shape, c.dtype), grad_hs[-1].contiguous(), rows * width
    cells = program("kernels/recurrent.cl", T=c.dtype)
    for t in reversed(range(length)):
        step, earlier = grad_gates[t], empty(c.shape, c.dtype)
        inputs = grad_h, grad_c, cs[t - 1] if t else c, cs[t], kept[t]
        cells.each("lstm_backward", count, step, earlier, *inputs, count, width)
        grad_h, grad_c = torch.addmm(grad_hs[t - 1], step, weight) if t else step @ weight, earlier
    return grad_gates, grad_h, grad_c


class Layer(torch.autograd.Function):
    """One direction of one layer: every step's h, and the last c."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        x, input_weight, bias, h, c, weight = inputs
        hs, cs, kept = _FORWARD(F.linear(x, input_weight, bias), h, c, weight)
        # Backward keeps its own copy of the states, so the output may be changed in place.
        earlier = torch.cat([h[None], hs[:-1]]) if ctx.needs_input_grad[5] else None
        ctx.save_for_backward(earlier, cs, kept, *inputs)
        return hs, cs[-1].clone()

    @staticmethod
    @outside_autocast
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        earlier, cs, kept, *inputs = ctx.saved_tensors
        needed = ctx.needs_input_grad
        if torch.is_grad_enabled():
            return _differentiable_gradients(inputs, needed, grads)
        x, input_weight, _, _, c, weight = inputs
        grad_gates, grad_h, grad_c = _BACKWARD(*grads, c, weight, cs, kept)
        rows = grad_gates.flatten(0, 1)
        return (
            grad_gates @ input_weight if needed[0] else None,
            rows.t() @ x.flatten(0, 1) if needed[1] else None,
            rows.sum(0) if needed[2] else None,
            grad_h,
            grad_c,
            rows.t() @ earlier.flatten(0, 1) if needed[5] else None,
        )


def _differentiable_gradients(inputs: list[Any], needed: Any, grads: Any) -> tuple[Any, ...]:
    """For `create_graph=True`: the layer again, from ops that autograd can see through."""
    # Through views, so that a tensor given twice, or made from another, is not counted twice.
    inputs = [t.view_as(t) if wanted else t for t, wanted in zip(inputs, needed, strict=True)]
    hs, cs, _ = _by_steps(F.linear(*inputs[:3]), *inputs[3:])
    sources = list(itertools.compress(inputs, needed))
    found = iter(torch.autograd.grad((hs, cs[-1]), sources, grads, create_graph=True))
    return tuple(next(found) if wanted else None for wanted in needed)
