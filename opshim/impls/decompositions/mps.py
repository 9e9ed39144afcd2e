"""Ops that torch calls only on MPS, and ways around MPS's faults that stay on the device."""

from typing import Any

import torch
from torch import Tensor

from opshim._torch.dispatcher import composite_kernel
from opshim.impls.decompositions.common import aten, need
from opshim.impls.decompositions.registry import decomposes


@decomposes("_scaled_dot_product_attention_math_for_mps")
def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        zeros = torch.zeros_like(attn_mask, dtype=query.dtype)
        attn_mask = zeros.masked_fill(attn_mask.logical_not(), -torch.inf)
    return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, *args, **kwargs)


@decomposes("max_pool2d_backward")
def max_pool2d_backward(
    grad: Tensor,
    input: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Tensor:
    window = kernel_size, stride, padding, dilation, ceil_mode
    indices = aten.max_pool2d_with_indices(input, *window)[1]
    return aten.max_pool2d_with_indices_backward(grad, input, *window, indices)


@decomposes("abs")
def integer_abs(input: Tensor) -> Tensor:
    need(input.dtype in (torch.int32, torch.int64), "integers that float32 cannot hold")
    return torch.maximum(input, -input)


@decomposes("lstm.input", differentiable=True)
def lstm_by_layers(input: Tensor, hx: Any, params: Any, *settings: Any) -> tuple[Tensor, ...]:
    """Torch's own LSTM for each layer, with the dropout between them left to the plain op."""
    has_biases, num_layers, dropout, train, *layout = settings
    whole: Any = composite_kernel(aten.lstm.input)
    count = len(params) // num_layers
    states = []
    for layer, state in enumerate(zip(*(each.chunk(num_layers) for each in hx), strict=True)):
        if layer:
            input = torch.dropout(input, dropout, train)
        weights = params[layer * count : (layer + 1) * count]
        input, *last = whole(input, state, weights, has_biases, 1, 0.0, train, *layout)
        states.append(last)
    hidden, cell = zip(*states, strict=True)
    return input, torch.cat(hidden), torch.cat(cell)
