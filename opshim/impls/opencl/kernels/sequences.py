"""Whole LSTM and GRU layers.

On an accelerator torch multiplies each step's input by the weights on its own, and records every
step for autograd. One product for the whole sequence and one op for the walk are many times faster.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from opshim._torch.modes import inside_functorch
from opshim.impls.opencl.kernels.recurrent_scan import Layer
from opshim.impls.opencl.runtime.api import aten, composite

# Packed sequences are padded, unless that would multiply their memory by more than this.
_MOST_PADDING = 4


class _Padded:
    """How sequences of one length become a layer's input, and its states the results."""

    def __init__(self, directions: int) -> None:
        self._both = directions == 2

    def spread(self, x: Tensor) -> Tensor:
        return torch.stack([x, x.flip(0)]) if self._both else x.contiguous()[None]

    def outputs(self, hs: Tensor) -> Tensor:
        if not self._both:
            return hs
        forward, reverse = hs.chunk(2, 1)
        return torch.cat([forward, reverse.flip(0)], 2)

    def last(self, states: Tensor) -> Tensor:
        return states[-1]


class _Packed:
    """The same for packed sequences.

    Each direction starts every sequence at step 0. A sequence that has ended goes on over its last
    input, and those steps reach no result, so their gradients are zero.
    """

    def __init__(self, directions: int, batch_sizes: Tensor, device: torch.device) -> None:
        count = partial(torch.arange, device="cpu")
        steps, rows = count(len(batch_sizes))[:, None], count(int(batch_sizes[0]))
        exists = rows < batch_sizes[:, None]
        ends = exists.sum(0) - 1
        times = torch.stack([steps.minimum(ends), (ends - steps).clamp(min=0)][:directions])
        sources = (batch_sizes.cumsum(0) - batch_sizes)[times] + rows
        columns, width = count(directions * len(rows)).view(directions, -1), directions * len(rows)
        outputs = (times * width + columns[:, None]).permute(1, 2, 0)[exists]
        self._shape, self._count = sources.shape, len(outputs)
        self._sources, self._outputs, self._lasts = (
            index.flatten().to(device) for index in (sources, outputs, ends * width + columns)
        )

    def spread(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._sources).unflatten(0, self._shape)

    def outputs(self, hs: Tensor) -> Tensor:
        return hs.flatten(0, 1).index_select(0, self._outputs).view(self._count, -1)

    def last(self, states: Tensor) -> Tensor:
        return states.flatten(0, 1).index_select(0, self._lasts)


def _is_usual(
    x: Tensor, batch: int, states: list[Tensor], weights: list[Tensor], *options: Any
) -> bool:
    has_biases, layers, _, _, bidirectional = options
    count = layers * (1 + bidirectional)
    return bool(
        x.numel()
        and len(weights) == count * (4 if has_biases else 2)  # there are more with projections
        and all(s.dim() == 3 and s.shape[:2] == (count, batch) for s in states)
        and all(t.device == x.device and t.dtype == x.dtype for t in (*states, *weights))
        and not torch.is_autocast_enabled(x.device.type)
        and not inside_functorch()
    )


def _layers(
    form: _Padded | _Packed, x: Tensor, states: list[Tensor], weights: list[Tensor], *options: Any
) -> tuple[Tensor, ...]:
    has_biases, layers, dropout, train, bidirectional = options
    directions, each, lasts = 1 + bidirectional, 4 if has_biases else 2, []
    for layer in range(layers):
        if layer and dropout and train:
            x = F.dropout(x, dropout)
        first, end = layer * directions, (layer + 1) * directions
        own = [_stacked(weights[first * each + i : end * each : each]) for i in range(each)]
        input_bias, bias = own[2:] or (None, None)
        h, *c = (state[first:end].flatten(0, 1) for state in states)
        if c and has_biases:
            input_bias, bias = own[2] + own[3], None
        runs = Layer.apply(form.spread(x), own[0], input_bias, h, c[0] if c else None, own[1], bias)
        lasts.append([form.last(run).unflatten(0, (directions, -1)) for run in runs])
        x = form.outputs(runs[0])
    return x, *map(torch.cat, zip(*lasts, strict=True))


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))


def _of_padded(op: Any, x: Tensor, hx: Any, weights: list[Tensor], *options: Any) -> Any:
    states, (*rest, batch_first) = [hx] if isinstance(hx, Tensor) else hx, options
    if x.dim() != 3 or not _is_usual(x, x.shape[1 - batch_first], states, weights, *rest):
        return op.decompose(x, hx, weights, *options)
    x = x.transpose(0, 1) if batch_first else x
    x, *lasts = _layers(_Padded(1 + rest[-1]), x, states, weights, *rest)
    return x.transpose(0, 1) if batch_first else x, *lasts


def _of_packed(op: Any, x: Tensor, sizes: Tensor, hx: Any, weights: Any, *options: Any) -> Any:
    states = [hx] if isinstance(hx, Tensor) else hx
    known = sizes.is_cpu and sizes.dim() == 1 and sizes.dtype is torch.int64
    counts = sizes.tolist() if known else []
    if not (
        counts
        and counts == sorted(counts, reverse=True)
        and counts[-1] > 0
        and x.shape[:-1] == (sum(counts),)
        and len(counts) * counts[0] <= _MOST_PADDING * len(x)
        and _is_usual(x, counts[0], states, weights, *options)
    ):
        return op.decompose(x, sizes, hx, weights, *options)
    return _layers(_Packed(1 + options[-1], sizes, x.device), x, states, weights, *options)


for _cell in (aten.lstm, aten.gru):
    composite(_cell.input)(partial(_of_padded, _cell.input))
    composite(_cell.data)(partial(_of_packed, _cell.data))
