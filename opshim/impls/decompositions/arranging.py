"""Ops that move or lay out elements without computing on them."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opshim.impls.decompositions.common import floating, need, reduced_dims, spread
from opshim.impls.decompositions.registry import decomposes
from opshim.impls.shapes import resized, wrap_dim


@decomposes("roll")
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        need(len(shifts) == 1, "one shift")
        return roll(x.reshape(-1), shifts, (0,)).view(x.shape)
    need(len(shifts) == len(dims), "a shift for each dimension")
    for shift, dim in zip(shifts, dims, strict=True):
        if x.numel():
            length = x.shape[dim]
            cut = -shift % length
            x = torch.cat([x.narrow(dim, cut, length - cut), x.narrow(dim, 0, cut)], dim)
    return x


@decomposes("flip")
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in reduced_dims(dims, x.dim()) if dims else ():
        if x.numel() > 1:
            x = x.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1, device=x.device))
    return x


@decomposes("cat")
def cat_without_empty_tensors(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    full = [x for x in tensors if x.numel()]
    need(0 < len(full) < len(tensors), "empty tensors among others")
    fitting = (0,), tuple(resized(full[0].shape, wrap_dim(dim, full[0].dim()), 0))
    need(all(x.numel() or x.shape in fitting for x in tensors), "shapes that fit")
    need(len({x.dtype for x in tensors}) == 1, "one dtype")
    return torch.cat(full, dim)


@decomposes("repeat")
def repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    """One dimension at a time. Torch's own version doubles the rank."""
    need(len(counts) >= x.dim() and min(counts, default=0) >= 0, "a count for each dimension")
    shape = [1] * (len(counts) - x.dim()) + list(x.shape)
    for dim, count in enumerate(counts):
        if count != 1:
            x = x.reshape(math.prod(shape[:dim]), 1, math.prod(shape[dim:])).expand(-1, count, -1)
            shape[dim] *= count
    return x.reshape(shape)


@decomposes("narrow_copy")
def narrow_copy(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    return x.narrow(wrap_dim(dim, x.dim()), start, length).clone(
        memory_format=torch.contiguous_format
    )


def _diagonal_of(rows: int, columns: int, device: Any) -> Tensor:
    """For each element of a matrix, how far above the main diagonal it lies."""
    need(rows >= 0 and columns >= 0, "no negative size")
    return torch.arange(columns, device=device) - torch.arange(rows, device=device).unsqueeze(1)


@decomposes("eye", "eye.m")
def eye(rows: int, columns: int | None = None, *, dtype: Any = None, **options: Any) -> Tensor:
    distance = _diagonal_of(rows, rows if columns is None else columns, options.get("device"))
    return (distance == 0).to(dtype or torch.get_default_dtype())


def _triangle(side: Any, rows: int, columns: int, offset: int = 0, **options: Any) -> Tensor:
    dtype = options.get("dtype") or torch.int64
    need(dtype in (torch.int64, torch.int32), "an index type")
    return side(_diagonal_of(rows, columns, options.get("device")), offset).nonzero().t().to(dtype)


decomposes("tril_indices")(partial(_triangle, torch.le))
decomposes("triu_indices")(partial(_triangle, torch.ge))


def _padded_axes(x: Tensor, padding: Sequence[int], mode: str, rank: int) -> list[Any]:
    """Each padded dimension, with the place in the input that each place of the result shows."""
    need(len(padding) == 2 * rank and x.dim() - rank in (1, 2), "two amounts for each dimension")
    need(all(x.shape[-rank - 1 :]) and x.dtype != torch.bool, "numbers to pad")
    axes = []
    for i in range(rank):
        dim, before, after = x.dim() - 1 - i, padding[2 * i], padding[2 * i + 1]
        last = x.shape[dim] - 1
        need(last + before + after >= 0, "a result that is not empty")
        index = torch.arange(-before, last + 1 + after, device=x.device)
        if mode == "reflection":
            need(max(before, after) <= last, "less padding than there is to reflect")
            axes.append((dim, last - (last - index.abs()).abs()))
        else:
            axes.append((dim, index.clamp(0, last)))
    return axes


def _define_padding(mode: str, rank: int) -> None:
    @decomposes(f"{mode}_pad{rank}d")
    def pad(x: Tensor, padding: Sequence[int]) -> Tensor:
        for dim, index in _padded_axes(x, padding, mode, rank):
            x = x.index_select(dim, index)
        return x

    @decomposes(f"{mode}_pad{rank}d_backward")
    @floating
    def pad_backward(grad: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
        for dim, index in _padded_axes(x, padding, mode, rank):
            grad = spread(grad, dim, index, x.shape[dim])
        return grad


for _rank in (1, 2, 3):
    _define_padding("reflection", _rank)
    _define_padding("replication", _rank)
