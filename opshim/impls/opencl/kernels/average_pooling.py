"""Average pooling, fixed and adaptive: a matrix of weights for each axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from opshim.impls.opencl.kernels._checks import expect, expect_alike
from opshim.impls.opencl.kernels._planes import Taps, resample, resample_backward
from opshim.impls.opencl.kernels._windows import Sizes, Windows, adaptive, in_2d_and_3d, sliding
from opshim.impls.shapes import per_dim


def _averages(
    windows: Sequence[Windows], with_padding: bool = True, divisor: int | None = None
) -> list[Taps]:
    expect(divisor != 0, "a divisor that is not zero")
    taps: list[Taps] = []
    for starts, ends, size, _ in windows:
        columns = starts[:, None] + np.arange((ends - starts).max())
        valid = (columns >= 0) & (columns < np.minimum(ends, size)[:, None])
        counts = ends - starts if with_padding else valid.sum(1)
        weights = 1 / counts[:, None] if divisor is None else 1 / (1 if taps else divisor)
        taps.append(Taps.of(columns, weights, valid))
    return taps


def _sliding_averages(
    axes: int,
    x: Tensor,
    window: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil: bool = False,
    *divisors: Any,
) -> list[Taps]:
    windows = sliding(axes, x, window, stride, padding, (1,), ceil)
    if axes == 3:
        fits = (w.size >= n for w, n in zip(windows, per_dim(window, 3), strict=True))
        expect(all(fits), "a volume no smaller than the window")
    return _averages(windows, *divisors)


@in_2d_and_3d("avg_pool{}d")
def avg_pool(axes: int, x: Tensor, *options: Any) -> Tensor:
    return resample(x, _sliding_averages(axes, x, *options))


@in_2d_and_3d("avg_pool{}d_backward")
def avg_pool_backward(axes: int, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    expect_alike(x, grad)
    return resample_backward(grad, _sliding_averages(axes, x, *options), x.shape, x)


@in_2d_and_3d("_adaptive_avg_pool{}d")
def adaptive_avg_pool(axes: int, x: Tensor, counts: Sizes) -> Tensor:
    return resample(x, _averages(adaptive(axes, x, counts)))


@in_2d_and_3d("_adaptive_avg_pool{}d_backward")
def adaptive_avg_pool_backward(axes: int, grad: Tensor, x: Tensor) -> Tensor:
    expect_alike(x, grad)
    return resample_backward(grad, _averages(adaptive(axes, x, grad.shape[-axes:])), x.shape, x)
