"""Upsampling, one dimension at a time.

Where each result comes from depends on sizes alone. That small table is worked out on the host, in
the precision that the CPU's kernel uses, so that both round to the same neighbour.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opshim.impls.decompositions.common import INF, floating, full_precision, need, need_all, spread
from opshim.impls.decompositions.registry import decomposes
from opshim.impls.shapes import along

#: Pairs of places in the input and their weights. No weights means ones.
Taps = list[tuple[Tensor, Tensor | None]]
Rule = Callable[[Tensor, int, float | None, bool], Taps]


def _ratio(out: Tensor, size: int, scale: float | None) -> Tensor:
    return out.new_tensor(1 / scale) if scale and scale > 0 else out.new_tensor(size) / len(out)


def _nearest(out: Tensor, size: int, scale: float | None, corners: bool) -> Taps:
    index = (out.float() * _ratio(out.float(), size, scale)).long().clamp(max=size - 1)
    # With a scale that the sizes round away, the CPU's kernels disagree among themselves.
    if len(out) in (size, 2 * size):
        need(index.equal(out.long() // (len(out) // size)), "a scale that fits the sizes")
    return [(index, None)]


def _nearest_exact(out: Tensor, size: int, scale: float | None, corners: bool) -> Taps:
    index = ((out.double() + 0.5) * _ratio(out.float(), size, scale)).float().long()
    return [(index.clamp(max=size - 1), None)]


def _source(out: Tensor, size: int, scale: float | None, corners: bool) -> Tensor:
    if corners:
        return out * (out.new_tensor(size - 1) / max(len(out) - 1, 1))
    return ((out.double() + 0.5) * _ratio(out, size, scale) - 0.5).to(out.dtype)


def _linear(out: Tensor, size: int, scale: float | None, corners: bool) -> Taps:
    if len(out) == size:
        return [(out.long(), torch.ones_like(out)), (out.long(), torch.zeros_like(out))]
    source = _source(out, size, scale, corners).clamp(min=0)
    left = source.long().clamp(max=size - 1)
    t = (source - left).clamp(0, 1)
    return [(left, 1 - t), ((left + 1).clamp(max=size - 1), t)]


def cubic_weights(t: Tensor) -> list[Tensor]:
    """Keys' cubic with a = -0.75, for the four neighbours of a point `t` past the second."""
    near = [(1.25 * x - 2.25) * x * x + 1 for x in (t, 1 - t)]
    far = [((-0.75 * x + 3.75) * x - 6) * x + 3 for x in (t + 1, 2 - t)]
    return [far[0], near[0], near[1], far[1]]


def _cubic(out: Tensor, size: int, scale: float | None, corners: bool) -> Taps:
    need(len(out) != size or scale in (None, 1), "a scale that fits the sizes")
    source = _source(out, size, scale, corners)
    left = source.floor().long().clamp(max=size - 1)
    weights = cubic_weights((source - left).clamp(0, 1))
    return [((left + k - 1).clamp(0, size - 1), weight) for k, weight in enumerate(weights)]


def _antialiased(reach: int, kernel: Callable[[Tensor], Tensor]) -> Rule:
    """A filter that widens as the image shrinks. A tap past a window's end has no weight."""

    def rule(out: Tensor, size: int, scale: float | None, corners: bool) -> Taps:
        need(len(out) != size or scale in (None, 1), "a scale that fits the sizes")
        need(len(out) > 1 or not corners, "two corners")
        ratio = out.new_tensor(size - 1) / (len(out) - 1) if corners else _ratio(out, size, scale)
        width, centre = ratio.clamp(min=1), ratio * (out + 0.5)
        first = (centre - reach * width + 0.5).long().clamp(min=0)
        end = (centre + reach * width + 0.5).long().clamp(max=size)
        need((end > first).all(), "an element in each window")
        places = first + torch.arange(int((end - first).max()), device="cpu").unsqueeze(1)
        weights = kernel(((places - centre + 0.5) / width).abs()) * (places < end)
        return list(zip(places.minimum(end - 1), weights / weights.sum(0), strict=True))

    return rule


def _keys(x: Tensor) -> Tensor:
    """Keys' cubic with a = -0.5, as Pillow has it."""
    far = (((x - 5) * x + 8) * x - 4) * -0.5
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, far * (x < 2))


@functools.lru_cache(maxsize=256)
def _table(rule: Rule, length: int, dtype: torch.dtype, *settings: Any) -> Taps:
    return rule(torch.arange(length, dtype=dtype, device="cpu"), *settings)


def _axes(
    rule: Rule, like: Tensor, shape: Sequence[int], output: Sequence[int], settings: Sequence[Any]
) -> Iterator[tuple[int, Taps]]:
    """Each resampled dimension of an input of `shape`, with its taps on the device."""
    rank = len(shape)
    need(rank == len(output) + 2 and min(*shape[1:], *output) > 0, "sizes above zero")
    need(max(*shape[2:], *output) <= 2**24, "sizes that float32 counts exactly")
    corners, *scales = (False, *settings) if rule in (_nearest, _nearest_exact) else settings
    scales += [None] * (len(output) - len(scales))
    for dim in range(rank - 1, 1, -1):
        taps = _table(rule, output[dim - 2], like.dtype, shape[dim], scales[dim - 2], corners)
        weights = [w if w is None else along(w.to(like.device), dim, rank) for _, w in taps]
        yield dim, [(index.to(like.device), w) for (index, _), w in zip(taps, weights, strict=True)]


def _weighted(x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else x * weight


def _define(name: str, rule: Rule, rank: int) -> None:
    antialiased = name.endswith("_aa")
    typed = full_precision if antialiased else floating

    def check(x: Tensor) -> None:
        if antialiased:  # No weight times infinity would be NaN.
            need_all(x.abs() < INF, "finite values")

    @decomposes(name)
    @typed
    def upsample(x: Tensor, output: Sequence[int], *settings: Any) -> Tensor:
        need(len(output) == rank, "a size for each dimension")
        check(x)
        for dim, taps in _axes(rule, x, x.shape, output, settings):
            parts = (_weighted(x.index_select(dim, index), weight) for index, weight in taps)
            x = functools.reduce(torch.add, parts)
        return x

    @decomposes(f"{name}_backward")
    @typed
    def backward(grad: Tensor, output: Sequence[int], shape: Sequence[int], *settings: Any) -> Any:
        need(list(grad.shape) == [*shape[:2], *output], "a gradient like the result")
        check(grad)
        for dim, taps in _axes(rule, grad, shape, output, settings):
            parts = (spread(_weighted(grad, w), dim, index, shape[dim]) for index, w in taps)
            grad = functools.reduce(torch.add, parts)
        return grad


for _rank, _name in enumerate(("linear1d", "bilinear2d", "trilinear3d"), 1):
    _define(f"upsample_{_name}", _linear, _rank)
    _define(f"upsample_nearest{_rank}d", _nearest, _rank)
    _define(f"_upsample_nearest_exact{_rank}d", _nearest_exact, _rank)
_define("upsample_bicubic2d", _cubic, 2)
_define("_upsample_bilinear2d_aa", _antialiased(1, lambda x: (1 - x).clamp(min=0)), 2)
_define("_upsample_bicubic2d_aa", _antialiased(2, _keys), 2)
