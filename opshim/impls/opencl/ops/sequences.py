"""Whole LSTM and GRU layers.

On an accelerator torch multiplies each step's input by the weights on its own. One product for
the whole sequence is several times faster, and halves the launches, both ways.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from opshim.impls.opencl.api import aten, composite


def _direction(
    x: Tensor, state: list[Tensor], weights: Sequence[Tensor], backwards: bool
) -> tuple[Tensor, list[Tensor]]:
    input_weight, hidden_weight, input_bias, hidden_bias = (*weights, None, None)[:4]
    assert input_weight is not None and hidden_weight is not None
    is_lstm = len(state) == 2
    if is_lstm and input_bias is not None:
        input_bias = input_bias + hidden_bias
    steps = F.linear(x, input_weight, input_bias).unbind()
    recurrent = hidden_weight.t()
    outputs = []
    for gates in reversed(steps) if backwards else steps:
        recalled = torch.mm(state[0], recurrent)
        if is_lstm:
            *state, _ = aten._thnn_fused_lstm_cell.default(gates, recalled, state[1])
        else:
            recalled = recalled if hidden_bias is None else recalled + hidden_bias
            *state, _ = aten._thnn_fused_gru_cell.default(gates, recalled, state[0])
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if backwards else outputs), state


def _layers(op: Any, x: Tensor, hx: Any, weights: list[Tensor], *options: Any) -> Any:
    has_biases, layers, dropout, train, bidirectional, batch_first = options
    states = list(hx) if op is aten.lstm.input else [hx]
    directions, each = 1 + bidirectional, 4 if has_biases else 2
    usual = (
        x.dim() == 3
        and x.numel()
        and len(weights) == layers * directions * each  # there are more with projections
        and all(s.shape[:2] == (layers * directions, x.shape[1 - batch_first]) for s in states)
        and all(t.device == x.device and t.dtype == x.dtype for t in (*states, *weights))
        and not torch.is_autocast_enabled(x.device.type)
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
            output, last = _direction(x, [s[k] for s in states], own, bool(k % directions))
            outputs.append(output)
            lasts.append(last)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*lasts, strict=True))


for _op in (aten.lstm.input, aten.gru.input):
    composite(_op)(partial(_layers, _op))
