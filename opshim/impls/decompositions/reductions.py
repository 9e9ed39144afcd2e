"""Sums, extremes and moments."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opshim.impls.decompositions.common import (
    floating,
    need,
    pick,
    real,
    reduced_dims,
    reverse_order,
)
from opshim.impls.decompositions.registry import decomposes

Dims = list[int] | None


@decomposes("amin")
@real
def amin(x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    return reverse_order(reverse_order(x).amax(list(dim), keepdim))


@decomposes("amax")
@real
def amax(x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    need(dim or x.numel(), "an element")
    for each in sorted(reduced_dims(dim, x.dim()), reverse=True):
        x = x.max(each, keepdim).values
    return x


def _extreme_along(find: Any, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """`argmax` or `argmin` and then a look-up, so that value and index agree, on a NaN too."""
    indices = find(x.long() if x.dtype is torch.bool else x, dim, keepdim=True)
    values = x.gather(dim % x.dim(), indices) if x.dim() else x
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


decomposes("max.dim")(real(partial(_extreme_along, torch.argmax)))
decomposes("min.dim")(real(partial(_extreme_along, torch.argmin)))
decomposes("max")(real(lambda x: x.amax()))
decomposes("min")(real(lambda x: x.amin()))


def _truth(every: bool, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """Counts the elements that decide it. Rounding cannot bring a sum of ones to zero."""
    flags = (~x if every else x) if x.dtype is torch.bool else (x == 0 if every else x != 0)
    counts = flags.float() if dim == [] else flags.float().sum(dim, keepdim)
    found = counts == 0 if every else counts > 0
    return found.to(torch.uint8 if x.dtype is torch.uint8 else torch.bool)


decomposes("any", "any.dim", "any.dims")(real(partial(_truth, False)))
decomposes("all", "all.dim", "all.dims")(real(partial(_truth, True)))


@decomposes("nansum")
@real
def nansum(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    need(dtype is None or not (dtype.is_complex or dtype == torch.bool), "a real result")
    numbers = pick(x != x, 0, x) if x.is_floating_point() else x
    return numbers.sum(dim, keepdim, dtype=dtype)


@decomposes("sum.dim_IntList")
def sum_of_narrow_integers(
    x: Tensor, dim: Dims, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    need(x.dtype in (torch.bool, torch.uint8, torch.int8, torch.int16), "narrow integers")
    need(dtype in (None, torch.int64), "an int64 result")
    return x.long().sum(dim, keepdim)


def _scale(x: Tensor, dims: list[int]) -> Tensor:
    """A power of two that keeps the squares of `x` in range, as the CPU's wider sums do."""
    one = x.new_ones(())
    if not x.numel():
        return one
    size = x.abs().amax(dims, keepdim=True)
    return pick(size > 1e15, 2.0**-70, pick(size < 1e-15, 2.0**70, one))


def _moments(x: Tensor, dim: Dims, correction: float | None, keepdim: bool) -> tuple[Tensor, ...]:
    """The variance of `x * scale`, the mean of `x`, and that scale."""
    dims = reduced_dims(dim, x.dim())
    scale = _scale(x, dims)
    x = x * scale
    mean = x.mean(dims, keepdim=True)
    count = x.numel() // max(mean.numel(), 1)
    freedom = max(count - (1 if correction is None else correction), 0)
    deviation = x - mean
    # The mean's own rounding error would count as spread when the data lie far from zero.
    deviation = deviation - deviation.mean(dims, keepdim=True)
    variance = (deviation * deviation).sum(dims, keepdim) / freedom
    scale = scale.expand_as(mean)
    return variance, (mean / scale).reshape(variance.shape), scale.reshape(variance.shape)


def _define_spread(name: str, root: bool) -> None:
    @decomposes(f"{name}_mean.correction")
    @floating
    def with_mean(
        x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
    ) -> tuple[Tensor, Tensor]:
        variance, mean, scale = _moments(x, dim, correction, keepdim)
        return (variance.sqrt() if root else variance / scale) / scale, mean

    decomposes(f"{name}.correction")(lambda *args, **options: with_mean(*args, **options)[0])


_define_spread("var", root=False)
_define_spread("std", root=True)


@decomposes("norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype")
@real
def norm(
    x: Tensor, p: float | None, dim: Sequence[int], keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    return torch.linalg.vector_norm(x, 2 if p is None else p, dim or None, keepdim, dtype=dtype)


@decomposes("trace")
@real
def trace(x: Tensor) -> Tensor:
    need(x.dim() == 2 and x.dtype in (torch.float32, torch.float64, torch.int64), "a usual matrix")
    return x.diagonal().sum()
