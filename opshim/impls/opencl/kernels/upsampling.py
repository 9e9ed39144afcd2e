"""`interpolate`: nearest, linear and cubic, with and without antialiasing.

Coordinates are computed in the precision that the CPU uses, so that they round the same way.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from opshim.impls.opencl.kernels._checks import expect
from opshim.impls.opencl.kernels._planes import (
    Array,
    Taps,
    expect_images,
    pick,
    resample,
    resample_backward,
)
from opshim.impls.opencl.runtime.api import aten, kernel


class _Axis(NamedTuple):
    old: int
    new: int
    scale: Any  # input pixels for each output pixel, as a numpy number
    corners: bool

    @property
    def steps(self) -> Array:
        return np.arange(self.new, dtype=type(self.scale))[:, None]

    def sources(self, lowest: float) -> tuple[Array, Array]:
        """The input pixel before each output pixel, and the fraction beyond it."""
        exact = self.scale * self.steps
        if not self.corners:
            # One rounding, as in the fused multiply-add that the CPU's kernels compile to.
            exact = (float(self.scale) * (self.steps.astype(float) + 0.5) - 0.5).astype(exact.dtype)
        exact = np.maximum(exact, lowest)
        whole = np.minimum(np.floor(exact), self.old - 1)
        return whole, (exact - whole).clip(0, 1)


def _nearest(offset: float, axis: _Axis) -> Taps:
    return Taps.of(np.minimum(np.floor((axis.steps + offset) * axis.scale), axis.old - 1))


def _linear(axis: _Axis) -> Taps:
    if axis.old == axis.new:
        return Taps.of(axis.steps)
    whole, fraction = axis.sources(0)
    columns = np.minimum(whole + np.arange(2), axis.old - 1)
    return Taps.of(columns, np.hstack([1 - fraction, fraction]))


def _keys(a: float, distance: Array) -> Array:
    """Keys's cubic convolution filter."""
    x = abs(distance)
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a
    return np.where(x <= 1, near, np.where(x < 2, far, 0))


def _cubic(axis: _Axis) -> Taps:
    whole, fraction = axis.sources(-math.inf)
    around = np.arange(-1, 3)
    return Taps.of((whole + around).clip(0, axis.old - 1), _keys(-0.75, around - fraction))


def _antialiased(radius: int, weigh: Callable[[Array], Array], axis: _Axis) -> Taps:
    real = type(axis.scale)
    stretch = max(axis.scale, real(1))
    support, centre = real(radius) * stretch, axis.scale * (axis.steps + 0.5)
    first = np.maximum(np.trunc((centre - support).astype(float) + 0.5), 0)
    last = np.minimum(np.trunc((centre + support).astype(float) + 0.5), axis.old)
    columns = first + np.arange(2 * math.ceil(support) + 1)
    valid = columns < last
    weights = weigh((columns - centre + 0.5) / stretch) * valid
    total = weights.sum(1, keepdims=True)
    return Taps.of(columns, weights / np.where(total == 0, 1, total), valid)


_FLOOR = partial(_nearest, 0.0)
_MODES: dict[str, tuple[int, Callable[[_Axis], Taps]]] = {
    **{f"upsample_nearest{n}d": (n, _FLOOR) for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": (n, partial(_nearest, 0.5)) for n in (1, 2, 3)},
    "upsample_linear1d": (1, _linear),
    "upsample_bilinear2d": (2, _linear),
    "upsample_trilinear3d": (3, _linear),
    "upsample_bicubic2d": (2, _cubic),
    "_upsample_bilinear2d_aa": (2, partial(_antialiased, 1, lambda x: np.maximum(1 - abs(x), 0))),
    "_upsample_bicubic2d_aa": (2, partial(_antialiased, 2, partial(_keys, -0.5))),
    "_upsample_lanczos2d_aa": (
        2,
        partial(_antialiased, 3, lambda x: np.sinc(x) * np.sinc(x / 3) * (abs(x) < 3)),
    ),
}


def _axes(
    name: str, dtype: torch.dtype, shape: Sequence[int], size: Sequence[int], options: Sequence[Any]
) -> list[_Axis]:
    count = _MODES[name][0]
    expect(len(size) == count == len(shape) - 2, f"{count} sizes")
    expect(min(*size, *shape[2:]) > 0, "sizes above zero")
    corners, *factors = (False, *options) if "nearest" in name else options
    factors += [None] * (count - len(factors))
    real = np.float64 if dtype == torch.float64 and "nearest" not in name else np.float32
    axes = []
    for old, new, factor in zip(shape[2:], size, factors, strict=True):
        if corners:
            scale = real(old - 1) / real(new - 1) if new > 1 else real(0)
        else:
            scale = real(1 / factor) if factor and factor > 0 else real(old) / real(new)
        axes.append(_Axis(old, new, scale, corners))
    return axes


def _snapped(axes: list[_Axis], ratios: Sequence[int]) -> list[_Axis]:
    """Some of the CPU's kernels ignore the scale factor when the sizes have these ratios."""
    return [
        a._replace(scale=type(a.scale)(a.old / a.new)) if a.new / a.old in ratios else a
        for a in axes
    ]


def _upsample(name: str, x: Tensor, size: Sequence[int], *options: Any) -> Tensor:
    count, taps_of = _MODES[name]
    expect_images(x, count, batched=True)
    axes = _axes(name, x.dtype, x.shape, size, options)
    if name.endswith("_aa"):
        return resample(x, [taps_of(a) if a.old != a.new else _linear(a) for a in axes])
    if "nearest" not in name:
        return resample(x, [taps_of(axis) for axis in axes])
    expect(x.is_floating_point() or x.dtype == torch.uint8, "floating-point or uint8 pixels")
    interleaved = count > 1 and x.shape[1] > 3 and x.movedim(1, -1).is_contiguous()
    if taps_of is _FLOOR and (interleaved or (count == 2 and sum(size) <= 128)):
        axes = _snapped(axes, (1, 2))
    return pick(x, [taps_of(axis).columns for axis in axes])


def _upsample_backward(
    name: str, grad: Tensor, size: Sequence[int], shape: Sequence[int], *options: Any
) -> Tensor:
    taps_of = _MODES[name][1]
    axes = _axes(name, grad.dtype, shape, size, options)
    if taps_of is _FLOOR:
        axes = _snapped(axes, (1, 2))
    elif "nearest" not in name and list(size) == list(shape[2:]):
        taps_of = _linear
    return resample_backward(grad, [taps_of(axis) for axis in axes], shape)


for _name in _MODES:
    if hasattr(aten, _name):  # Lanczos is recent
        kernel(getattr(aten, _name).default)(partial(_upsample, _name))
        kernel(getattr(aten, f"{_name}_backward").default)(partial(_upsample_backward, _name))
