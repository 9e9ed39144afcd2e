"""Max and average pooling: fixed, adaptive and fractional, and max unpooling."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from opshim.impls.opencl.api import aten, empty, kernel, zeros
from opshim.impls.opencl.ops._checks import (
    accumulator,
    empty_as,
    expect,
    expect_alike,
    expect_floats,
)
from opshim.impls.opencl.ops._each import each
from opshim.impls.opencl.ops._gather import Lines, scatter
from opshim.impls.opencl.ops._operands import coordinate, ramp, write
from opshim.impls.opencl.ops._planes import (
    ROLLED,
    Array,
    Taps,
    each_pixel,
    expect_images,
    per_axis,
    resample,
    resample_backward,
)

Sizes = Sequence[int]


class _Windows(NamedTuple):
    """Where each window starts and ends along one axis, padding included."""

    starts: Array
    ends: Array
    size: int  # of the input
    gap: int = 1


def _for_each_axis(values: Sizes, axes: int) -> Sizes:
    expect(len(values) in (1, axes), "one size, or one for each dimension")
    return list(values) * (axes // len(values))


def _sliding(
    axes: int,
    x: Tensor,
    window: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil: bool = False,
) -> list[_Windows]:
    expect_images(x, axes)
    options = (_for_each_axis(v, axes) for v in (window, stride or window, padding, dilation))
    found = []
    for size, width, step, pad, gap in zip(x.shape[-axes:], *options, strict=True):
        expect(min(width, step, gap) > 0 and 0 <= pad <= width // 2, "a valid window")
        reach = (width - 1) * gap + 1
        count = (size + 2 * pad - reach + (step - 1 if ceil else 0)) // step + 1
        count -= ceil and (count - 1) * step >= size + pad
        expect(count > 0, "a window that fits the input")
        starts = np.arange(count) * step - pad
        found.append(_Windows(starts, np.minimum(starts + reach, size + pad), size, gap))
    return found


def _adaptive(axes: int, x: Tensor, counts: Sizes) -> list[_Windows]:
    expect_images(x, axes)
    expect(len(counts) == axes and min(counts) > 0, "an output size for each dimension")
    return [
        _Windows(np.arange(n) * size // n, -(-np.arange(1, n + 1) * size // n), size)
        for size, n in zip(x.shape[-axes:], counts, strict=True)
    ]


def _pooled_shape(x: Tensor, windows: Sequence[_Windows]) -> tuple[int, ...]:
    return (*x.shape[: -len(windows)], *(len(w.starts) for w in windows))


def _flat_strides(sizes: Sizes) -> list[int]:
    return [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


def _numbered(name: str, values: Sizes) -> dict[str, int]:
    return {f"{name}{axis}": value for axis, value in enumerate(values)}


def _dot(axes: int, left: str, right: str) -> str:
    return " + ".join(f"{left}{axis} * {right}{axis}" for axis in range(axes))


def _loops(axes: int, step: str) -> str:
    loop = "{r} for (int i{a} = first{a}; i{a} < last{a}; i{a} += " + step + ")\n"
    return "".join(loop.format(a=axis, r=ROLLED) for axis in range(axes))


def _maxima(
    x: Tensor, shape: Sizes, gaps: Sizes, bounds: dict[str, Tensor], bundle: bool = True
) -> tuple[Tensor, Tensor]:
    expect(x.dtype != torch.bool, "numbers")
    axes = len(gaps)
    out, indices = empty_as(x, shape), empty_as(x, shape, torch.int64)
    each_pixel(
        axes,
        f"""T_x_C best[PLANES];
        int where[PLANES];
        EACH_PLANE {{ best[p] = T_x_LOWEST; where[p] = {_dot(axes, "first", "flat")}; }}
        {_loops(axes, "gap{a}")} EACH_PLANE {{
            const T_x_C value = x_pixel({_dot(axes, "i", "stride")});
            if (value > best[p] || IS_NAN(value)) {{
                best[p] = value;
                where[p] = {_dot(axes, "i", "flat")};
            }}
        }}
        EACH_PLANE {{ out_put(best[p]); indices_put(where[p]); }}""",
        {"out": out, "indices": indices},
        {"x": x},
        torch.float32,
        bundle,
        **bounds,
        **_numbered("gap", gaps),
        **_numbered("stride", x.stride()[-axes:]),
        **_numbered("flat", _flat_strides(x.shape[-axes:])),
    )
    return out, indices


def _max_pool(x: Tensor, windows: Sequence[_Windows]) -> tuple[Tensor, Tensor]:
    firsts = [np.where(w.starts < 0, w.starts % w.gap, w.starts) for w in windows]
    lasts = [np.minimum(w.ends, w.size) for w in windows]
    bounds = {**per_axis("first", firsts), **per_axis("last", lasts)}
    return _maxima(x, _pooled_shape(x, windows), [w.gap for w in windows], bounds)


def _max_pool_backward(
    grad: Tensor, x: Tensor, indices: Tensor, windows: Sequence[_Windows]
) -> Tensor:
    """Each pixel asks the windows that cover it whether it was their maximum."""
    expect_floats(x, grad)
    expect(indices.dtype == torch.int64, "int64 indices")
    expect(grad.shape == indices.shape == _pooled_shape(x, windows), "the output's shape")
    axes, out = len(windows), empty_as(x, x.shape)
    each_pixel(
        axes,
        f"""C total[PLANES] = {{0}};
        {_loops(axes, "1")} EACH_PLANE {{
            const C share = grad_pixel({_dot(axes, "i", "stride")});
            if (indices_pixel({_dot(axes, "i", "index_stride")}) == place) total[p] += share;
        }}
        EACH_PLANE out_put(total[p]);""",
        {"out": out},
        {"grad": grad, "indices": indices},
        accumulator(x.dtype),
        place=ramp(_flat_strides(x.shape[-axes:])),
        **per_axis("first", [w.ends.searchsorted(np.arange(w.size), "right") for w in windows]),
        **per_axis("last", [w.starts.searchsorted(np.arange(w.size), "right") for w in windows]),
        **_numbered("stride", grad.stride()[-axes:]),
        **_numbered("index_stride", indices.stride()[-axes:]),
    )
    return out


def max_pool(axes: int, x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return _max_pool(x, _sliding(axes, x, *options))


def max_pool_backward(axes: int, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    return _max_pool_backward(grad, x, options[-1], _sliding(axes, x, *options[:-1]))


def adaptive_max_pool(axes: int, x: Tensor, counts: Sizes) -> tuple[Tensor, Tensor]:
    expect_floats(x)
    return _max_pool(x, _adaptive(axes, x, counts))


def adaptive_max_pool_backward(axes: int, grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    return _max_pool_backward(grad, x, indices, _adaptive(axes, x, grad.shape[-axes:]))


def _averages(
    windows: Sequence[_Windows], with_padding: bool = True, divisor: int | None = None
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
    windows = _sliding(axes, x, window, stride, padding, (1,), ceil)
    if axes == 3:
        fits = (w.size >= n for w, n in zip(windows, _for_each_axis(window, 3), strict=True))
        expect(all(fits), "a volume no smaller than the window")
    return _averages(windows, *divisors)


def avg_pool(axes: int, x: Tensor, *options: Any) -> Tensor:
    return resample(x, _sliding_averages(axes, x, *options))


def avg_pool_backward(axes: int, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    expect_alike(x, grad)
    return resample_backward(grad, _sliding_averages(axes, x, *options), x.shape, x)


def adaptive_avg_pool(axes: int, x: Tensor, counts: Sizes) -> Tensor:
    return resample(x, _averages(_adaptive(axes, x, counts)))


def adaptive_avg_pool_backward(axes: int, grad: Tensor, x: Tensor) -> Tensor:
    expect_alike(x, grad)
    return resample_backward(grad, _averages(_adaptive(axes, x, grad.shape[-axes:])), x.shape, x)


def fractional_max_pool(
    axes: int, x: Tensor, window: Sizes, counts: Sizes, samples: Tensor
) -> tuple[Tensor, Tensor]:
    expect_images(x, axes)
    expect_floats(x, samples)
    expect(len(window) == len(counts) == axes, "a size for each dimension")
    planes = x.shape[:-axes]
    expect(samples.shape == (*(1, *planes)[-2:], axes), "samples for each channel")
    # Torch draws for the width first in two dimensions, and last in three.
    draws = samples.reshape(*planes, *[1] * axes, axes).unbind(-1)[:: -1 if axes == 2 else 1]
    bounds = {}
    for axis, (size, width, count) in enumerate(zip(x.shape[-axes:], window, counts, strict=True)):
        expect(min(width, count) > 0 and count + width + axes - 3 <= size, "windows that fit")
        shape = (*planes, *(count if other == axis else 1 for other in range(axes)))
        first, last = empty(shape, torch.int32), empty(shape, torch.int32)
        each(
            shape,
            """const C pace = (C)room / max(count - 1, 1);
            first = i == count - 1 ? room : (int)((i + draw) * pace) - (int)(draw * pace);
            first = clamp(first, 0, room);
            last = first + width;""",
            compute=accumulator(x.dtype),
            first=write(first),
            last=write(last),
            draw=draws[axis],
            i=coordinate(axis, axes),
            room=size - width,
            count=count,
            width=width,
        )
        bounds.update({f"first{axis}": first, f"last{axis}": last})
    return _maxima(x, (*planes, *counts), [1] * axes, bounds, bundle=False)


def _spread(name: str, x: Tensor, indices: Tensor, sizes: Sizes, combine: str) -> Tensor:
    """Send each pixel to the place that its index names in an image of these sizes."""
    axes = len(sizes)
    expect_images(x, axes)
    expect_floats(x)
    expect(indices.dtype == torch.int64 and indices.shape == x.shape, "an index for each pixel")
    out, dim = zeros((*x.shape[:-axes], *sizes), x.dtype), x.dim() - axes
    lines = Lines.along(out.flatten(dim), dim)
    scatter(name, lines, dim, indices.flatten(dim), x.flatten(dim), combine)
    return out


def fractional_max_pool_backward(axes: int, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    return _spread("fractional_max_pool", grad, options[-1], x.shape[-axes:], "sum")


def max_unpool(axes: int, x: Tensor, indices: Tensor, sizes: Sizes, *window: Sizes) -> Tensor:
    expect(len(sizes) == axes and all(len(given) == axes for given in window), f"{axes} sizes")
    expect(not window or min(window[0]) > 0, "strides above zero")
    return _spread("max_unpool", x, indices, sizes, "set")


for _name, _function in {
    "max_pool{}d_with_indices": max_pool,
    "max_pool{}d_with_indices_backward": max_pool_backward,
    "adaptive_max_pool{}d": adaptive_max_pool,
    "adaptive_max_pool{}d_backward": adaptive_max_pool_backward,
    "fractional_max_pool{}d": fractional_max_pool,
    "fractional_max_pool{}d_backward": fractional_max_pool_backward,
    "max_unpool{}d": max_unpool,
    "avg_pool{}d": avg_pool,
    "avg_pool{}d_backward": avg_pool_backward,
    "_adaptive_avg_pool{}d": adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": adaptive_avg_pool_backward,
}.items():
    for _axes in (2, 3):
        kernel(getattr(aten, _name.format(_axes)).default)(partial(_function, _axes))
