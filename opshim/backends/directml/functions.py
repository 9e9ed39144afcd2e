"""The fused functions of `torch_directml`, written in plain ops for any device.

Their names and arguments are the real package's. They accept more than it does, and have gradients.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

__all__ = [
    "apply_rotary_position_emb",
    "mlp_llama",
    "mlp_phi2",
    "mlp_phi3",
    "multi_head_attention",
    "rmsnorm",
]

#: What DirectML adds to a masked score. It is finite, so a query with no key attends to them all.
_MASKED = -10000.0


def rmsnorm(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(input.dtype)


def mlp_llama(
    input: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    weight3: Tensor,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    bias3: Tensor | None = None,
) -> Tensor:
    """The weights are those of the gate, the way up and the way down."""
    gate, up = F.linear(input, weight1, bias1), F.linear(input, weight2, bias2)
    return F.linear(F.silu(gate) * up, weight3, bias3)


def mlp_phi2(
    input: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
) -> Tensor:
    return F.linear(F.gelu(F.linear(input, weight1, bias1), approximate="tanh"), weight2, bias2)


def mlp_phi3(
    input: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
) -> Tensor:
    gate, up = F.linear(input, weight1, bias1).chunk(2, -1)
    return F.linear(F.silu(gate) * up, weight2, bias2)


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_heads: int,
    past_key: Tensor | None,
    past_value: Tensor | None,
    mask_opt: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and all keys and values so far as (batch, head, position, feature).

    The mask is 1 where a query may see a key, and 0 where it may not.
    """

    def by_head(new: Tensor, past: Tensor | None = None) -> Tensor:
        heads = new.unflatten(-1, (num_heads, embed_dim // num_heads)).transpose(1, 2)
        # The caller keeps it as a cache, so it must not be a view of an argument.
        return torch.cat([heads] if past is None else [past, heads], 2)

    keys, values = by_head(key, past_key), by_head(value, past_value)
    bias = None if mask_opt is None else (1 - mask_opt.to(query.dtype)) * _MASKED
    output = F.scaled_dot_product_attention(by_head(query), keys, values, bias)
    return output.transpose(1, 2).flatten(2), keys, values


def apply_rotary_position_emb(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    min_input_pos: int,
    sequence_length: int,
    embed_dim: int,
) -> tuple[Tensor, Tensor]:
    """Rotate the first `embed_dim` features of each head, and keep the rest."""
    cos, sin = (table.narrow(-2, min_input_pos, sequence_length) for table in (cos, sin))

    def rotate(heads: Tensor) -> Tensor:
        turning, kept = heads[..., :embed_dim], heads[..., embed_dim:]
        first, second = turning.chunk(2, -1)
        turned = turning * cos + torch.cat([-second, first], -1) * sin
        return torch.cat([turned, kept], -1) if kept.numel() else turned

    return rotate(query), rotate(key)
