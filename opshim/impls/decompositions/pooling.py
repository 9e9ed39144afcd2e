"""Pooling, one dimension at a time, over windows whose places are worked out on the host."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opshim.impls.decompositions.common import (
    floating,
    full_precision,
    need,
    need_within,
    pick,
    spread,
)
from opshim.impls.decompositions.registry import decomposes
from opshim.impls.shapes import along, per_dim

Sizes = Sequence[int]


class _Windows(NamedTuple):
    """One row for each window along a dimension, on the host."""

    #: A tap that is not `inside` its window and the input repeats one that is.
    places: Tensor
    inside: Tensor
    #: What an average divides by.
    sizes: Tensor

    def read(self, x: Tensor, dim: int) -> Tensor:
        """`x` with `dim` split in two: the windows, and the taps of each."""
        taps = x.index_select(dim, self.places.reshape(-1).to(x.device))
        return taps.unflatten(dim, self.places.shape)

    def blank(self, taps: Tensor, dim: int) -> Tensor:
        if self.inside.all():
            return taps
        inside = self.inside.reshape(*self.inside.shape, *[1] * (taps.dim() - dim - 2))
        return pick(inside.to(taps.device), taps, 0)


def _count(length: int) -> Tensor:
    return torch.arange(length, device="cpu")


def _windows(places: Tensor, inside: Tensor, sizes: Tensor | None = None) -> _Windows:
    need(inside.any(1).all(), "an element in each window")
    first = places.gather(1, inside.int().argmax(1, keepdim=True))
    return _Windows(places.where(inside, first), inside, inside.sum(1) if sizes is None else sizes)


@functools.lru_cache(maxsize=256)
def _sliding(
    size: int, kernel: int, stride: int, pad: int, dilation: int, ceil: bool, counts_pad: bool
) -> _Windows:
    need(min(kernel, stride, dilation) > 0 and 0 <= pad <= kernel // 2, "a valid window")
    count = (size + 2 * pad - dilation * (kernel - 1) - 1 + ceil * (stride - 1)) // stride + 1
    count -= ceil and (count - 1) * stride >= size + pad
    need(count > 0, "room for a window")
    places = _count(count).unsqueeze(1) * stride - pad + _count(kernel) * dilation
    sizes = (places < size + pad).sum(1) if counts_pad else None
    return _windows(places, (places >= 0) & (places < size), sizes)


@functools.lru_cache(maxsize=256)
def _adaptive(size: int, count: int) -> _Windows:
    need(count > 0, "a window")
    number = _count(count).unsqueeze(1)
    start, end = number * size // count, -(-(number + 1) * size // count)
    places = start + _count(int((end - start).max()))
    return _windows(places, places < end)


def _extent(x: Tensor, rank: int) -> Sizes:
    need(x.dim() - rank in (1, 2) and all(x.shape[-rank - 1 :]), "channels and an extent")
    return x.shape[-rank:]


def _slide(
    x: Tensor, rank: int, kernel: Sizes, stride: Sizes, pad: Any, dilation: Any, *flags: bool
) -> list[_Windows]:
    settings = [per_dim(each, rank) for each in (kernel, stride or kernel, pad, dilation)]
    return [_sliding(*axis, *flags) for axis in zip(_extent(x, rank), *settings, strict=True)]


def _adapt(x: Tensor, rank: int, output: Sizes) -> list[_Windows]:
    need(len(output) == rank, "a size for each dimension")
    return [_adaptive(*axis) for axis in zip(_extent(x, rank), output, strict=True)]


def _maximum(x: Tensor, axes: list[_Windows]) -> tuple[Tensor, Tensor]:
    extent = x.shape[-len(axes) :]
    total = math.prod(extent)
    places = torch.arange(total, device=x.device).view(extent).expand_as(x)
    for dim, windows in enumerate(axes, x.dim() - len(axes)):
        taps, places = windows.read(x, dim), windows.read(places, dim)
        x = taps.amax(dim + 1)
        # The CPU points at the first of equal values, but at the last NaN.
        merit = torch.where(
            taps != taps, places, pick(taps == x.unsqueeze(dim + 1), ~places, ~total)
        )
        merit = merit.amax(dim + 1)
        places = torch.where(merit < 0, ~merit, merit)
    return x, places


def _divisor(x: Tensor, axes: list[_Windows], override: int | None) -> Any:
    if override is not None:
        need(override, "a divisor other than zero")
        return override
    sizes = (along(windows.sizes, i, len(axes)) for i, windows in enumerate(axes))
    return functools.reduce(torch.mul, sizes).to(x.dtype).to(x.device)


def _average(x: Tensor, axes: list[_Windows], override: int | None = None) -> Tensor:
    for dim, windows in enumerate(axes, x.dim() - len(axes)):
        x = windows.blank(windows.read(x, dim), dim).sum(dim + 1)
    return x / _divisor(x, axes, override)


def _average_backward(
    grad: Tensor, x: Tensor, axes: list[_Windows], override: int | None = None
) -> Tensor:
    first = x.dim() - len(axes)
    need(grad.shape == (*x.shape[:first], *(len(w.sizes) for w in axes)), "a matching gradient")
    grad = grad / _divisor(x, axes, override)
    for dim, windows in enumerate(axes, first):
        shape = (*grad.shape[:dim], *windows.places.shape, *grad.shape[dim + 1 :])
        taps = windows.blank(grad.unsqueeze(dim + 1).expand(shape), dim).flatten(dim, dim + 1)
        grad = spread(taps, dim, windows.places.reshape(-1).to(x.device), x.shape[dim])
    return grad


def _define_maximum(rank: int) -> None:
    @decomposes(f"max_pool{rank}d_with_indices")
    @floating
    def max_pool(
        x: Tensor, kernel: Sizes, stride: Sizes = (), pad: Any = 0, gap: Any = 1, ceil: bool = False
    ) -> tuple[Tensor, Tensor]:
        return _maximum(x, _slide(x, rank, kernel, stride, pad, gap, ceil, False))

    @decomposes(f"adaptive_max_pool{rank}d")
    @floating
    def adaptive_max_pool(x: Tensor, output: Sizes) -> tuple[Tensor, Tensor]:
        return _maximum(x, _adapt(x, rank, output))

    @decomposes(
        f"max_pool{rank}d_with_indices_backward",
        f"adaptive_max_pool{rank}d_backward",
        f"fractional_max_pool{rank}d_backward",
    )
    @floating
    def max_pool_backward(grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
        places = rest[-1]
        need(grad.shape == places.shape and grad.shape[:-rank] == x.shape[:-rank], "like shapes")
        zeros = torch.zeros_like(x.flatten(-rank))
        return zeros.scatter_add(-1, places.flatten(-rank), grad.flatten(-rank)).view(x.shape)

    @decomposes(f"max_unpool{rank}d")
    @floating
    def max_unpool(x: Tensor, places: Tensor, output: Sizes, *window: Sizes) -> Tensor:
        _extent(x, rank)
        need(places.shape == x.shape and places.dtype == torch.int64, "a place for each value")
        need(all(len(sizes) == rank for sizes in (output, *window)), "a size for each dimension")
        need(min(output) > 0 and (not window or min(window[0]) > 0), "sizes above zero")
        need_within(places, 0, math.prod(output))
        zeros = x.new_zeros(*x.shape[:-rank], math.prod(output))
        return zeros.scatter(-1, places.flatten(-rank), x.flatten(-rank)).unflatten(-1, output)


def _define_average(rank: int) -> None:
    typed = floating if rank == 2 else full_precision

    def windows(
        x: Tensor,
        kernel: Sizes,
        stride: Sizes = (),
        pad: Any = 0,
        ceil: bool = False,
        counts_pad: bool = True,
        override: int | None = None,
    ) -> tuple[list[_Windows], int | None]:
        sizes = zip(_extent(x, rank), per_dim(kernel, rank), strict=True)
        need(rank == 2 or all(size >= width for size, width in sizes), "room for the kernel")
        return _slide(x, rank, kernel, stride, pad, 1, ceil, counts_pad), override

    @decomposes(f"avg_pool{rank}d")
    @typed
    def avg_pool(x: Tensor, *settings: Any) -> Tensor:
        return _average(x, *windows(x, *settings))

    @decomposes(f"avg_pool{rank}d_backward")
    @typed
    def avg_pool_backward(grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
        return _average_backward(grad, x, *windows(x, *settings))

    @decomposes(f"_adaptive_avg_pool{rank}d")
    @floating
    def adaptive_avg_pool(x: Tensor, output: Sizes) -> Tensor:
        return _average(x, _adapt(x, rank, output))

    @decomposes(f"_adaptive_avg_pool{rank}d_backward")
    @floating
    def adaptive_avg_pool_backward(grad: Tensor, x: Tensor) -> Tensor:
        return _average_backward(grad, x, _adapt(x, rank, grad.shape[-rank:]))


for _rank in (2, 3):
    _define_maximum(_rank)
    _define_average(_rank)
