"""Scaled dot-product attention as one op.

Torch has no way for a device in Python to be chosen for fused attention, so the composite op is
replaced. It then calls the op that the CPU uses: that one has a gradient formula, and a CPU kernel
to check against or fall back to.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opshim._torch.shortcuts import may_fuse
from opshim.impls.opencl.kernels import attention_dropout
from opshim.impls.opencl.kernels._checks import expect, expect_floats
from opshim.impls.opencl.products import flash, flash_units, tuning
from opshim.impls.opencl.products.attention import Attention
from opshim.impls.opencl.runtime.api import aten, composite, kernel
from opshim.impls.shapes import broadcasts

Tensors = tuple[Tensor, ...]

_FUSED = aten._scaled_dot_product_flash_attention_for_cpu.default
_WHOLE = aten.scaled_dot_product_attention.default


@composite(_WHOLE)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    keys, values, mask = key, value, attn_mask
    if options.get("enable_gqa") and _shares_heads(query, key, value):
        copies = query.shape[1] // key.shape[1]
        if query.shape[2] == 1 and not is_causal and _is_one_row(mask):
            # The heads that share a key are then so many queries of it, and nothing is copied.
            grouped = query.reshape(len(query), -1, copies, query.shape[3])
            found = scaled_dot_product_attention(grouped, key, value, mask, dropout_p, **options)
            return found.reshape(query.shape)
        keys, values = (
            x.unsqueeze(2).expand(-1, -1, copies, -1, -1).flatten(1, 2) for x in (key, value)
        )
    if mask is not None and mask.dtype is torch.bool and query.is_floating_point():
        mask = mask.log().to(query.dtype)  # 0 where it is true, and minus infinity elsewhere
    if (
        (dropout_p and not (0 < dropout_p < 1 and _may_drop(query, key, value, mask)))
        or not torch.backends.cuda.flash_sdp_enabled()  # `sdpa_kernel` sets it for every device
        or not _fits(query, keys, values, mask)
        or (mask is not None and (is_causal or mask.requires_grad))
    ):
        return _WHOLE.decompose(query, key, value, attn_mask, dropout_p, is_causal, **options)
    scale = options.get("scale")
    if not dropout_p:
        return _FUSED(query, keys, values, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
    kept = query.new_empty((*query.shape[:3], keys.shape[2]), dtype=torch.bool)
    kept.bernoulli_(1 - dropout_p)
    scale = 1 / math.sqrt(query.shape[3]) if scale is None else scale
    settings = mask, kept, is_causal, scale, 1 / (1 - dropout_p)
    return attention_dropout.AttentionDropout.apply(query, keys, values, *settings)


def _may_drop(query: Tensor, *others: Tensor | None) -> bool:
    # This function serves other backends too, which have no kernel for that op.
    return query.device.type == "opencl" and may_fuse(query, *others)


def _is_one_row(mask: Tensor | None) -> bool:
    """Whether all heads and queries have the same mask."""
    return mask is None or (mask.dim() in (2, 4) and all(n == 1 for n in mask.shape[-3:-1]))


def _shares_heads(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return (
        query.dim() == key.dim() == 4
        and key.shape == value.shape
        and 0 < key.shape[1] < query.shape[1]
        and query.shape[1] % key.shape[1] == 0
    )


def _fits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether the fused op takes these, on the CPU too."""
    tensors = (query, key, value)
    if not (
        query.is_floating_point()
        and all(x.dim() == 4 and x.numel() and x.stride(3) == 1 for x in tensors)
        and all(x.dtype == query.dtype and x.device == query.device for x in tensors)
        and key.shape == value.shape == (*query.shape[:2], key.shape[2], query.shape[3])
    ):
        return False
    scores = (*query.shape[:3], key.shape[2])
    return mask is None or (
        mask.dim() in (2, 4)
        and mask.device == query.device
        and mask.dtype in (query.dtype, torch.float32)
        and broadcasts(mask.shape, scores)
    )


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> Attention:
    mask, scale = options.get("attn_mask"), options.get("scale")
    expect(_fits(query, key, value, mask), "matching batches of heads, and a mask that fits them")
    expect(not dropout_p, "no dropout")
    scale = 1 / math.sqrt(query.shape[3]) if scale is None else scale
    return Attention(query, key, value, mask, causal, scale)


def _fastest(name: str, call: Attention, run: Callable[[Attention], Tensors]) -> Tensors:
    if not flash.suits(call):
        return run(call)
    samples, heads, queries, features = call.query.shape
    return tuning.either(
        f"{name} {call.causal} {call.mask is not None}",
        (samples * heads, queries, call.key.shape[2], features),
        lambda: run(flash.Flash(**vars(call))),
        lambda: run(call),
    )


@kernel(_FUSED)
def fused(query: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    call = _attention(query, *args, **options)
    found = flash_units.forward(call)
    out, logsumexp = found or _fastest("attention", call.widened(), Attention.forward)
    return out.to(query.dtype), logsumexp


@kernel(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def fused_backward(grad: Tensor, *args: Any, **options: Any) -> tuple[Tensor, ...]:
    query, key, value, out, logsumexp, *settings = args
    call = _attention(query, key, value, *settings, **options)
    expect_floats(query, grad, out)
    expect(grad.shape == out.shape == query.shape, "an output and gradient of the query's shape")
    expect(logsumexp.shape == query.shape[:3], "a logsumexp for each query")
    if found := flash_units.backward(call, grad, out, logsumexp):
        return found
    call = call.widened()
    wide = [x.to(call.query.dtype) for x in (grad, out, logsumexp)]
    gradients = _fastest("attention backward", call, lambda way: way.backward(*wide))
    return tuple(x.to(query.dtype) for x in gradients)
