"""An LSTM's or a GRU's walk through time as one op each way, with its directions side by side.

A sequence is (steps, rows, features). Its rows are the first direction's batch, then the second's.
A weight has a matrix for each direction. A GRU has None for `c` and for all that goes with it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opshim._torch.autocast import outside_autocast
from opshim.impls.decompositions import recurrent as reference
from opshim.impls.opencl.kernels._checks import expect, expect_floats
from opshim.impls.opencl.kernels._layers import define, differentiable_gradients
from opshim.impls.opencl.products.matrices import multiply
from opshim.impls.opencl.runtime.api import aten, empty, kernel, program
from opshim.impls.opencl.runtime.replay import replayed

# A plan covers this many steps, so that a sequence of a new length finds most of its plans made.
_STRETCH = 16


def _times(rows: Tensor, matrices: Tensor, bias: Any = None) -> Tensor:
    product = rows.unflatten(0, (len(matrices), -1)) @ matrices
    return (product if bias is None else product + bias[:, None]).flatten(0, 1)


def _by_steps(gates: Tensor, h: Tensor, c: Any, weight: Tensor, bias: Any) -> list[Tensor]:
    lstm = reference.lstm_cell if gates.is_cpu else aten._thnn_fused_lstm_cell.default
    gru = reference.gru_cell if gates.is_cpu else aten._thnn_fused_gru_cell.default
    steps: list[tuple[Tensor, ...]] = []
    for step in gates.unbind():
        recalled = _times(h, weight.mT, bias)
        if c is None:
            h, kept = gru(step, recalled, h)
            steps.append((kept, h))
        else:
            h, c, kept = lstm(step, recalled, c)
            steps.append((kept, h, c))
    return list(map(torch.stack, zip(*steps, strict=True)))


def _backward_by_steps(
    grad_hs: Tensor, grad_cs: Any, c: Any, cs: Any, weight: Tensor, kept: Tensor
) -> list[Tensor]:
    grad_h: Any = 0
    grad_c: Any = 0
    steps: list[Any] = []
    for t in reversed(range(len(kept))):
        if c is None:
            *step, carried = reference.gru_cell_backward(grad_hs[t] + grad_h, kept[t], False)[:3]
        else:
            states = grad_hs[t] + grad_h, grad_cs[t] + grad_c, cs[t - 1] if t else c, cs[t]
            (*step, grad_c), carried = (
                reference.lstm_cell_backward(*states, kept[t], False)[:2],
                None,
            )
        steps.append(step)
        grad_h = _times(steps[-1][-1], weight) + (0 if carried is None else carried)
    grad_gates, *others = map(torch.stack, zip(*steps[::-1], strict=True))
    return [grad_gates, grad_h, *(others or [grad_c])]


# `gates` is the input's share of each step's gates. The results are each step's workspace, h and c.
_FORWARD = {
    cell: define(
        f"{cell}_scan(Tensor gates, Tensor h, Tensor? c, Tensor weight, Tensor? bias) -> Tensor[]",
        _by_steps,
    )
    for cell in ("lstm", "gru")
}
# The results are the gradients of `gates`, of `h`, and of `c` or else of h's share of the gates.
_BACKWARD = {
    cell: define(
        f"{cell}_scan_backward(Tensor grad_hs, Tensor? grad_cs, Tensor? c, Tensor? cs, "
        "Tensor weight, Tensor kept) -> Tensor[]",
        _backward_by_steps,
    )
    for cell in ("lstm", "gru")
}


def _widths(weight: Tensor, c: Tensor | None) -> tuple[int, int, int]:
    """Those of a state, of its gates and of its workspace."""
    width = weight.shape[-1]
    return (width, 3 * width, 5 * width) if c is None else (width, 4 * width, 4 * width)


def _check(run: Tensor, weight: Tensor, c: Any, *shaped: tuple[Any, tuple[int, ...]]) -> None:
    expect_floats(run, weight, *(tensor for tensor, _ in shaped))
    expect(run.dim() == weight.dim() == 3 and run.numel() and weight.numel(), "a sequence")
    fits = weight.shape[1] == _widths(weight, c)[1] and run.shape[1] % len(weight) == 0
    expect(fits and all(t is None or t.shape == s for t, s in shaped), "a recurrent layer's shapes")


def _packed(*tensors: Tensor | None) -> list[Any]:
    """Contiguous, with strides that say nothing of the length even along a dimension of one."""
    return [None if t is None else t.reshape(-1).contiguous().view(t.shape) for t in tensors]


def _at(index: int | slice, *sequences: Tensor | None) -> list[Any]:
    return [None if sequence is None else sequence[index] for sequence in sequences]


@replayed
def _walk(h: Tensor, c: Any, recurrent: Tensor, bias: Any, *sequences: Any) -> None:
    cells, sizes = program("kernels/recurrent.cl", T=h.dtype), (h.numel(), h.shape[1])
    for t in range(len(sequences[0])):
        recalled = multiply(h.unflatten(0, (len(recurrent), -1)), recurrent, bias)
        gates, kept, hy, cy = _at(t, *sequences)
        if c is None:
            cells.each("gru", sizes[0], hy, kept, gates, recalled, h, None, None, *sizes)
        else:
            cells.each("lstm", sizes[0], hy, cy, kept, gates, recalled, c, None, None, *sizes)
        h, c = hy, cy


@kernel(*_FORWARD.values(), replay=False)
def scan(gates: Tensor, h: Tensor, c: Any, weight: Tensor, bias: Any) -> list[Tensor]:
    steps, (width, wide, widest) = gates.shape[:2], _widths(weight, c)
    states = [(state, (*steps[1:], width)) for state in (h, c)]
    _check(gates, weight, c, (gates, (*steps, wide)), (bias, weight.shape[:2]), *states)
    gates, h, c = _packed(gates, h, c)
    kept, hs = empty((*steps, widest), h.dtype), empty((*steps, width), h.dtype)
    cs = None if c is None else empty(hs.shape, h.dtype)
    recurrent = weight.mT.contiguous() if len(gates) > 8 else weight.mT
    bias = None if bias is None else bias[:, None]
    for start in range(0, len(gates), _STRETCH):
        if start:
            h, c = _at(start - 1, hs, cs)
        _walk(h, c, recurrent, bias, *_at(slice(start, start + _STRETCH), gates, kept, hs, cs))
    return [kept, hs] if cs is None else [kept, hs, cs]


@replayed
def _walk_back(grad_h: Any, grad_c: Any, c: Any, weight: Tensor, *sequences: Any) -> Any:
    """`grad_h` and `grad_c` come from the later steps, and are returned for the earlier ones."""
    for t in reversed(range(len(sequences[0]))):
        grad_hy, grad_cy, kept, grad_gates, grad_recalled, cy = _at(t, *sequences)
        carried, sizes = empty(grad_hy.shape, kept.dtype), (grad_hy.numel(), grad_hy.shape[1])
        launch = program("kernels/recurrent.cl", T=kept.dtype).each
        by_direction = partial(torch.unflatten, dim=0, sizes=(len(weight), -1))
        if c is None:
            results = grad_gates, grad_recalled, carried
            launch("gru_backward", sizes[0], *results, grad_hy, kept, grad_h, *sizes)
            grad_h = multiply(by_direction(grad_recalled), weight, by_direction(carried))
        else:
            inputs = grad_hy, grad_cy, sequences[-1][t - 1] if t else c, cy, kept, grad_h, grad_c
            launch("lstm_backward", sizes[0], grad_gates, carried, *inputs, *sizes)
            grad_h, grad_c = multiply(by_direction(grad_gates), weight), carried
    return grad_h, grad_c


@kernel(*_BACKWARD.values(), replay=False)
def scan_backward(
    grad_hs: Tensor, grad_cs: Any, c: Any, cs: Any, weight: Tensor, kept: Tensor
) -> list[Tensor]:
    steps, (width, wide, widest) = kept.shape[:2], _widths(weight, c)
    runs = [(run, (*steps, width)) for run in (grad_hs, grad_cs, cs)]
    _check(kept, weight, c, (kept, (*steps, widest)), (c, (*steps[1:], width)), *runs)
    expect((c is None) == (cs is None), "every step's c")
    grad_hs, grad_cs, c, cs, kept = _packed(grad_hs, grad_cs, c, cs, kept)
    grad_gates = empty((*steps, wide), kept.dtype)
    grad_recalled: Any = empty(grad_gates.shape, kept.dtype) if c is None else None
    sequences = grad_hs, grad_cs, kept, grad_gates, grad_recalled, cs
    grad_h: Any = None
    grad_c: Any = None
    for start in reversed(range(0, len(kept), _STRETCH)):
        stretch = _at(slice(start, start + _STRETCH), *sequences)
        before = _at(start - 1, cs)[0] if start else c
        grad_h, grad_c = _walk_back(grad_h, grad_c, before, weight, *stretch)
    return [grad_gates, grad_h.flatten(0, 1), grad_recalled if c is None else grad_c]


def _by_direction(sequence: Tensor, directions: int) -> Tensor:
    """As (directions, steps × batch, features)."""
    return sequence.unflatten(1, (directions, -1)).transpose(0, 1).flatten(1, 2)


def _layer(walk: Any, x: Tensor, input_weight: Tensor, input_bias: Any, *rest: Any) -> Any:
    rows, weight = x.flatten(1, 2), input_weight.mT
    gates = (
        rows @ weight if input_bias is None else torch.baddbmm(input_bias[:, None], rows, weight)
    )
    return walk(gates.unflatten(1, x.shape[1:3]).transpose(0, 1).flatten(1, 2), *rest)


class Layer(torch.autograd.Function):
    """Every step's h, and an LSTM's c, for an x of (directions, steps, batch, features)."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        h, c = inputs[3:5]
        kept, hs, *cs = _layer(_FORWARD["gru" if c is None else "lstm"], *inputs)
        # Backward keeps its own copy of the states, so the output may be changed in place.
        earlier = torch.cat([h[None], hs[:-1]]) if ctx.needs_input_grad[5] else None
        ctx.save_for_backward(earlier, kept, cs[0] if cs else None, *inputs)
        return hs, *cs

    @staticmethod
    @outside_autocast
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        earlier, kept, cs, *inputs = ctx.saved_tensors
        needed = ctx.needs_input_grad
        if torch.is_grad_enabled():
            return differentiable_gradients(
                lambda *given: _layer(_by_steps, *given)[1:], inputs, needed, grads
            )
        x, input_weight, _, _, c, weight, _ = inputs
        walk, grad_cs = (_BACKWARD["gru"], None) if c is None else (_BACKWARD["lstm"], grads[1])
        grad_gates, grad_h, other = walk(grads[0], grad_cs, c, cs, weight, kept)
        rows = _by_direction(grad_gates, len(x))
        recalled = _by_direction(other, len(x)) if c is None else rows
        return (
            (rows @ input_weight).view(x.shape) if needed[0] else None,
            rows.mT @ x.flatten(1, 2) if needed[1] else None,
            rows.sum(1) if needed[2] else None,
            grad_h,
            None if c is None else other,
            recalled.mT @ _by_direction(earlier, len(x)) if needed[5] else None,
            recalled.sum(1) if needed[6] else None,
        )
