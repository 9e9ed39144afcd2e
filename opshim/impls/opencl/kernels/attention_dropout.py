"""Attention with dropout as one op each way. For backward it keeps one byte for each score."""

import math
from typing import Any

import torch
from torch import Tensor

from opshim._torch.autocast import outside_autocast
from opshim._torch.shortcuts import may_fuse
from opshim.impls.opencl.kernels._checks import accumulator, expect, expect_floats
from opshim.impls.opencl.kernels._layers import define, differentiable_gradients
from opshim.impls.opencl.products import flash_units
from opshim.impls.opencl.products.attention import Attention
from opshim.impls.opencl.runtime.api import aten, kernel

_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor kept, bool causal, float scale, "
    "float boost"
)


def _call(query: Tensor, key: Tensor, value: Tensor, mask: Any, kept: Tensor, *rest: Any) -> Any:
    causal, scale, boost = rest
    expect_floats(query, key, value)
    expect(query.dim() == key.dim() == 4 and kept.dtype is torch.bool, "batches of heads")
    keys = (*query.shape[:2], key.shape[2], query.shape[3])
    expect(key.shape == value.shape == keys, "a value for each key")
    expect(kept.shape == (*query.shape[:3], keys[2]), "a bool for each score")
    return Attention(query, key, value, mask, causal, scale, kept.contiguous(), boost)


def _scores(query: Tensor, key: Tensor, mask: Any, causal: bool, scale: float) -> Tensor:
    dtype = accumulator(query.dtype)
    scores = query.to(dtype) @ key.to(dtype).mT * scale
    if causal:
        later = scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    return scores if mask is None else scores + mask


def _by_parts(query: Tensor, key: Tensor, value: Tensor, mask: Any, *rest: Any) -> Any:
    kept, causal, scale, boost = rest
    scores = _scores(query, key, mask, causal, scale)
    out = (aten._safe_softmax(scores, 3) * kept * boost) @ value.to(scores.dtype)
    return out.to(query.dtype), scores.logsumexp(3).nan_to_num(math.nan, math.inf, 0.0)


def _backward_by_parts(grad: Tensor, out: Tensor, logsumexp: Tensor, *inputs: Any) -> Any:
    query, key, value, mask, kept, causal, scale, boost = inputs
    weights = (_scores(query, key, mask, causal, scale) - logsumexp[..., None]).exp()
    grad, out, query, key, value = (x.to(weights.dtype) for x in (grad, out, query, key, value))
    slopes = weights * (grad @ value.mT * kept * boost - (grad * out).sum(3, True)) * scale
    gradients = slopes @ key, slopes.mT @ query, (weights * kept * boost).mT @ grad
    return tuple(x.to(inputs[0].dtype) for x in gradients)


def _fake(query: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(query), query.new_empty(query.shape[:3], dtype=accumulator(query.dtype))


_FORWARD = define(f"attention_dropout({_INPUTS}) -> (Tensor, Tensor)", _by_parts, _fake)
_BACKWARD = define(
    f"attention_dropout_backward(Tensor grad, Tensor out, Tensor logsumexp, {_INPUTS}) "
    "-> (Tensor, Tensor, Tensor)",
    _backward_by_parts,
    lambda grad, out, logsumexp, *inputs: tuple(map(torch.empty_like, inputs[:3])),
)


@kernel(_FORWARD)
def forward(query: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
    call = _call(query, *inputs)
    out, logsumexp = flash_units.forward(call) or call.widened().forward()
    return out.to(query.dtype), logsumexp


@kernel(_BACKWARD)
def backward(grad: Tensor, out: Tensor, logsumexp: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    call = _call(*inputs)
    expect(grad.shape == out.shape == call.query.shape, "a gradient of the query's shape")
    expect(logsumexp.shape == out.shape[:3], "a logsumexp for each query")
    if found := flash_units.backward(call, grad, out, logsumexp):
        return found
    call = call.widened()
    gradients = call.backward(*(x.to(call.query.dtype) for x in (grad, out, logsumexp)))
    return tuple(x.to(inputs[0].dtype) for x in gradients)


class AttentionDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        out, logsumexp = _FORWARD(*inputs)
        # Torch's own ops let the output be changed in place, so backward gets a copy.
        ctx.save_for_backward(out.clone(), logsumexp, *inputs[:5])
        ctx.settings = inputs[5:]
        return out

    @staticmethod
    @outside_autocast
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        out, logsumexp, *inputs = ctx.saved_tensors + ctx.settings
        if torch.is_grad_enabled() or not may_fuse(*grads):
            with torch.enable_grad():
                return differentiable_gradients(
                    lambda *given: _by_parts(*given)[0], inputs, ctx.needs_input_grad, grads
                )
        return *_BACKWARD(grads[0], out, logsumexp, *inputs), *[None] * 5
