"""Whole LSTM and GRU layers.

On an accelerator torch multiplies each step's input by the weights on its own. One product for
the whole sequence is several times faster, and halves the launches, both ways.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from opshim._torch.modes import inside_functorch
from opshim.impls.opencl.kernels.lstm_scan import Layer
from opshim.impls.opencl.runtime.api import aten, composite


def _lstm(x: Tensor, state: list[Tensor], weights: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    bias = weights[2] + weights[3] if len(weights) > 2 else None
    outputs, cell = Layer.apply(x, weights[0], bias, *state, weights[1])
    return outputs, [outputs[-1], cell]


def _gru(x: Tensor, state: list[Tensor], weights: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    input_bias, hidden_bias = weights[2:] or (None, None)
    outputs, recurrent = [*state], weights[1].t()
    for gates in F.linear(x, weights[0], input_bias).unbind():
        h = outputs[-1]
        recalled = h @ recurrent if hidden_bias is None else torch.addmm(hidden_bias, h, recurrent)
        outputs.append(aten._thnn_fused_gru_cell.default(gates, recalled, h)[0])
    return torch.stack(outputs[1:]), outputs[-1:]


def _layers(op: Any, x: Tensor, hx: Any, weights: list[Tensor], *options: Any) -> Any:
    has_biases, layers, dropout, train, bidirectional, batch_first = options
    run, states = (_lstm, list(hx)) if op is aten.lstm.input else (_gru, [hx])
    directions, each = 1 + bidirectional, 4 if has_biases else 2
    usual = (
        x.dim() == 3
        and x.numel()
        and len(weights) == layers * directions * each  # there are more with projections
        and all(s.shape[:2] == (layers * directions, x.shape[1 - batch_first]) for s in states)
        and all(t.device == x.device and t.dtype == x.dtype for t in (*states, *weights))
        and not torch.is_autocast_enabled(x.device.type)
        and not inside_functorch()
    )
    if not usual:
        return op.decompose(x, hx, weights, *options)
    x = x.transpose(0, 1) if batch_first else x
    lasts = []
    for layer in range(layers):
        if layer and dropout and train:
            x = F.dropout(x, dropout)
        x, outputs = x.contiguous(), []
        for k in range(layer * directions, (layer + 1) * directions):
            own = weights[k * each : (k + 1) * each]
            output, last = run(x.flip(0) if k % directions else x, [s[k] for s in states], own)
            outputs.append(output.flip(0) if k % directions else output)
            lasts.append(last)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*lasts, strict=True))


for _op in (aten.lstm.input, aten.gru.input):
    composite(_op)(partial(_layers, _op))
