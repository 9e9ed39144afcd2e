"""`grid_sample` in two and three dimensions: a weighted sum over each point's neighbours."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opshim.impls.decompositions.common import floating, need, need_all, pick
from opshim.impls.decompositions.registry import decomposes
from opshim.impls.decompositions.resampling import cubic_weights

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


class _Tap(NamedTuple):
    """One neighbour along one dimension. `slope` is the weight's derivative by the grid."""

    place: Tensor
    inside: Tensor
    weight: Tensor
    slope: Tensor


def _confine(at: Tensor, size: int, padding: int, corners: bool) -> tuple[Tensor, Tensor]:
    """A coordinate after the padding rule, and its derivative."""
    slope = torch.ones_like(at)
    if padding == _REFLECTION:
        low, span = (0.0, size - 1) if corners else (-0.5, size)
        if not span:
            return at * 0, slope * 0
        rest = (at - low).abs().remainder(2 * span)
        backwards = rest >= span
        slope = torch.where(backwards != (at < low), -slope, slope)
        at = torch.where(backwards, 2 * span - rest, rest) + low
    if padding != _ZEROS:
        at, slope = at.clamp(0, size - 1), pick((at > 0) & (at < size - 1), slope, 0)
    return at, slope


def _cubic_slopes(t: Tensor) -> list[Tensor]:
    near = [(3.75 * x - 4.5) * x for x in (t, 1 - t)]
    far = [(-2.25 * x + 7.5) * x - 6 for x in (t + 1, 2 - t)]
    return [far[0], near[0], -near[1], -far[1]]


def _taps(grid: Tensor, size: int, mode: int, padding: int, corners: bool) -> list[_Tap]:
    scale = (size - 1 if corners else size) / 2
    at = (grid + 1) * scale - (0 if corners else 0.5)
    if mode == _CUBIC:
        left = at.floor()
        places = [_confine(left + k, size, padding, corners)[0] for k in range(-1, 3)]
        weights, slopes = cubic_weights(at - left), _cubic_slopes(at - left)
    else:
        at, slope = _confine(at, size, padding, corners)
        if mode == _NEAREST:
            places, weights, slopes = [at.round()], [torch.ones_like(at)], [slope * 0]
        else:
            left = at.floor()
            places, weights, slopes = [left, left + 1], [left + 1 - at, at - left], [-slope, slope]
    return [
        _Tap(place.clamp(0, size - 1).long(), (place >= 0) & (place < size), weight, slope * scale)
        for place, weight, slope in zip(places, weights, slopes, strict=True)
    ]


def _neighbours(
    x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool
) -> Iterator[tuple[Tensor, Tensor, Sequence[_Tap]]]:
    """For each corner of the cell: its place in a flat channel, whether it exists, and its taps."""
    extent = x.shape[2:]
    need(grid.dim() == x.dim() and grid.shape[-1] == len(extent), "a coordinate a dimension")
    need(grid.shape[0] == x.shape[0] and all(extent), "a grid for each image")
    need(mode in range(3 if len(extent) == 2 else 2) and padding in range(3), "a known mode")
    need_all(grid.abs() < 2**20, "finite coordinates")
    points = grid.flatten(1, -2).unsqueeze(1).unbind(-1)[::-1]
    axes = [_taps(*axis, mode, padding, corners) for axis in zip(points, extent, strict=True)]
    for taps in itertools.product(*axes):
        place, inside = taps[0].place, taps[0].inside
        for tap, size in zip(taps[1:], extent[1:], strict=True):
            place, inside = place * size + tap.place, inside & tap.inside
        yield place.expand(-1, x.shape[1], -1), inside, taps


def _product(factors: Any) -> Tensor:
    return functools.reduce(torch.mul, factors)


def _define(rank: int) -> None:
    @decomposes(f"grid_sampler_{rank}d")
    @floating
    def sample(x: Tensor, grid: Tensor, *settings: Any) -> Tensor:
        need(x.dim() == rank + 2, "a batch of images")
        flat, total = x.flatten(2), x.new_zeros(())
        for place, inside, taps in _neighbours(x, grid, *settings):
            total = total + pick(inside, flat.gather(2, place), 0) * _product(
                t.weight for t in taps
            )
        return total.view(*x.shape[:2], *grid.shape[1:-1])

    @decomposes(f"grid_sampler_{rank}d_backward")
    @floating
    def backward(grad: Tensor, x: Tensor, grid: Tensor, *rest: Any) -> tuple[Any, Tensor]:
        *settings, (wants_image, _) = rest
        flat, grad = x.flatten(2), grad.flatten(2)
        to_image = torch.zeros_like(flat)
        to_grid = [grad.new_zeros(grad.shape[0], 1, grad.shape[2])] * rank
        for place, inside, taps in _neighbours(x, grid, *settings):
            if wants_image:
                share = pick(inside, grad * _product(t.weight for t in taps), 0)
                to_image = to_image.scatter_add(2, place, share)
            if settings[0] != _NEAREST:
                pull = (pick(inside, flat.gather(2, place), 0) * grad).sum(1, keepdim=True)
                for i, tap in enumerate(taps):
                    slope = _product(t.slope if t is tap else t.weight for t in taps)
                    to_grid[i] = to_grid[i] + pull * slope
        moved = torch.stack(to_grid[::-1], -1).view(grid.shape)
        return to_image.view(x.shape) if wants_image else None, moved


_define(2)
_define(3)
