"""Where pooling windows lie, and how one function serves images and volumes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from opshim.impls.opencl.kernels._checks import expect
from opshim.impls.opencl.kernels._planes import Array, expect_images
from opshim.impls.opencl.runtime.api import aten, kernel
from opshim.impls.shapes import per_dim

Sizes = Sequence[int]
F = TypeVar("F", bound=Callable[..., Any])


class Windows(NamedTuple):
    """Where each window starts and ends along one axis, padding included."""

    starts: Array
    ends: Array
    size: int  # of the input
    gap: int = 1


def sliding(
    axes: int,
    x: Tensor,
    window: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil: bool = False,
) -> list[Windows]:
    expect_images(x, axes)
    options = (per_dim(v, axes) for v in (window, stride or window, padding, dilation))
    found = []
    for size, width, step, pad, gap in zip(x.shape[-axes:], *options, strict=True):
        expect(min(width, step, gap) > 0 and 0 <= pad <= width // 2, "a valid window")
        reach = (width - 1) * gap + 1
        count = (size + 2 * pad - reach + (step - 1 if ceil else 0)) // step + 1
        count -= ceil and (count - 1) * step >= size + pad
        expect(count > 0, "a window that fits the input")
        starts = np.arange(count) * step - pad
        found.append(Windows(starts, np.minimum(starts + reach, size + pad), size, gap))
    return found


def adaptive(axes: int, x: Tensor, counts: Sizes) -> list[Windows]:
    expect_images(x, axes)
    expect(len(counts) == axes and min(counts) > 0, "an output size for each dimension")
    return [
        Windows(np.arange(n) * size // n, -(-np.arange(1, n + 1) * size // n), size)
        for size, n in zip(x.shape[-axes:], counts, strict=True)
    ]


def pooled_shape(x: Tensor, windows: Sequence[Windows]) -> tuple[int, ...]:
    return (*x.shape[: -len(windows)], *(len(w.starts) for w in windows))


def in_2d_and_3d(name: str) -> Callable[[F], F]:
    """Register a function for `name` with 2 and 3 put in. That number is its first argument."""

    def register(function: F) -> F:
        for axes in (2, 3):
            kernel(getattr(aten, name.format(axes)).default)(partial(function, axes))
        return function

    return register
