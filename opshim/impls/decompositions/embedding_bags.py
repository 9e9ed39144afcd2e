"""EmbeddingBag. The side results are what the CPU's backward pass expects, so the two can mix."""

from typing import Any

import torch
from torch import Tensor

from opshim.impls.decompositions.common import floating, need, need_all, need_within, pick, spread
from opshim.impls.decompositions.registry import decomposes

_SUM, _MEAN, _MAX = range(3)


def _bags(indices: Tensor, offsets: Tensor) -> Tensor:
    """The bag that each index belongs to."""
    starts = offsets[1:].long()
    return spread(torch.ones_like(starts), 0, starts, len(indices) + 1)[:-1].cumsum(0)


def _kept(indices: Tensor, padding: int, rows: Tensor) -> Tensor:
    return rows if padding < 0 else pick((indices != padding).unsqueeze(1), rows, 0)


@decomposes("_embedding_bag", "_embedding_bag_forward_only")
@floating
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    shares: Tensor | None = None,
    include_last_offset: bool = False,
    padding: int = -1,
) -> tuple[Tensor, ...]:
    count = len(offsets) - include_last_offset
    need(mode == _SUM or (mode == _MEAN and shares is None), "a sum or a mean")
    need(weight.dim() == 2 and indices.dim() == offsets.dim() == 1, "a matrix and two vectors")
    need(indices.dtype == offsets.dtype and offsets.dtype in (torch.int32, torch.int64), "indices")
    need(count > 0 and (shares is None or shares.shape == indices.shape), "bags to fill")
    need_within(indices, 0, len(weight))
    edges = torch.cat([offsets, offsets.new_full((1,), len(indices))])
    ordered = (edges[1:] >= edges[:-1]) & (edges[0] == 0) & (edges[count] == len(indices))
    need_all(ordered, "offsets that divide all the indices")
    bags, rows = _bags(indices, offsets), weight.index_select(0, indices)
    rows = rows if shares is None else rows * shares.unsqueeze(1)
    total = spread(_kept(indices, padding, rows), 0, bags, count)
    sizes = spread((indices != padding).long(), 0, bags, count)
    if mode == _MEAN:
        total = total / sizes.clamp(min=1).unsqueeze(1).to(total.dtype)
    sizes = sizes.to(offsets.dtype)
    return total, bags.to(offsets.dtype), sizes, sizes


@decomposes("_embedding_bag_backward")
def backward(grad: Tensor, indices: Tensor, offsets: Tensor, _: Tensor, *rest: Any) -> Tensor:
    sizes, greatest, length, by_frequency, mode, sparse, *last = rest
    need(not sparse, "a dense gradient")
    bags = _bags(indices, offsets)
    return dense_backward(grad, indices, bags, sizes, greatest, length, by_frequency, mode, *last)


@decomposes("_embedding_bag_dense_backward")
@floating
def dense_backward(
    grad: Tensor,
    indices: Tensor,
    bags: Tensor,
    sizes: Tensor,
    greatest: Tensor,
    length: int,
    scale_grad_by_freq: bool,
    mode: int,
    shares: Tensor | None,
    padding: int = -1,
) -> Tensor:
    need(mode != _MAX and not scale_grad_by_freq, "a plain sum or mean")
    need_within(bags, 0, len(grad))
    if mode == _MEAN:
        grad = grad / sizes[: len(grad)].clamp(min=1).unsqueeze(1).to(grad.dtype)
    rows = grad.index_select(0, bags)
    rows = rows if shares is None else rows * shares.unsqueeze(1)
    return spread(_kept(indices, padding, rows), 0, indices.long(), length)


@decomposes("_embedding_bag_per_sample_weights_backward")
@floating
def shares_backward(
    grad: Tensor,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _: Tensor,
    mode: int,
    padding: int = -1,
) -> Tensor:
    bags = _bags(indices, offsets)
    need_within(bags, 0, len(grad))
    products = grad.index_select(0, bags) * weight.index_select(0, indices)
    return _kept(indices, padding, products).sum(1)
