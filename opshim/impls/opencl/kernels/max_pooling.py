"""Max pooling: fixed, adaptive and fractional, and max unpooling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opshim._torch.strides import dense_strides
from opshim.impls.opencl.codegen.loops import each
from opshim.impls.opencl.codegen.operands import coordinate, ramp, write
from opshim.impls.opencl.kernels._checks import accumulator, empty_as, expect, expect_floats
from opshim.impls.opencl.kernels._gather import Lines, scatter
from opshim.impls.opencl.kernels._planes import ROLLED, each_pixel, expect_images, per_axis
from opshim.impls.opencl.kernels._windows import (
    Sizes,
    Windows,
    adaptive,
    in_2d_and_3d,
    pooled_shape,
    sliding,
)
from opshim.impls.opencl.runtime.api import empty, limits, zeros


def _numbered(name: str, values: Sizes) -> dict[str, int]:
    return {f"{name}{axis}": value for axis, value in enumerate(values)}


def _dot(axes: int, left: str, right: str) -> str:
    return " + ".join(f"{left}{axis} * {right}{axis}" for axis in range(axes))


def _loops(axes: int, step: str) -> str:
    loop = "{r} for (int i{a} = first{a}; i{a} < last{a}; i{a} += " + step + ")\n"
    return "".join(loop.format(a=axis, r=ROLLED) for axis in range(axes))


def _maxima(
    x: Tensor,
    shape: Sizes,
    widths: Sizes,
    gaps: Sizes,
    bounds: dict[str, Tensor],
    bundle: bool = True,
) -> tuple[Tensor, Tensor]:
    """No window has more pixels along an axis than `widths` says."""
    expect(x.dtype != torch.bool, "numbers")
    axes = len(gaps)
    out, indices = empty_as(x, shape), empty_as(x, shape, torch.int64)
    if math.prod(widths) > limits().longest_loop:
        # Halving the outermost axis keeps the order in which the CPU meets the pixels.
        cut = next(axis for axis, width in enumerate(widths) if width > 1)
        half, first, last = -(-widths[cut] // 2), f"first{cut}", f"last{cut}"
        widths = [half if axis == cut else width for axis, width in enumerate(widths)]
        middle = torch.minimum(bounds[first] + half * gaps[cut], bounds[last])
        early, late = (
            _maxima(x, shape, widths, gaps, bounds | {end: middle}, bundle) for end in (last, first)
        )
        wins = (late[0] > early[0]) | (late[0] != late[0])
        out.copy_(late[0].where(wins, early[0]))
        return out, indices.copy_(late[1].where(wins, early[1]))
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
        {
            **bounds,
            **_numbered("gap", gaps),
            **_numbered("stride", x.stride()[-axes:]),
            **_numbered("flat", dense_strides(x.shape[-axes:])),
        },
        math.prod(widths),
        bundle,
    )
    return out, indices


def _max_pool(x: Tensor, windows: Sequence[Windows]) -> tuple[Tensor, Tensor]:
    firsts = [np.where(w.starts < 0, w.starts % w.gap, w.starts) for w in windows]
    lasts = [np.minimum(w.ends, w.size) for w in windows]
    bounds = {**per_axis("first", firsts), **per_axis("last", lasts)}
    widths = [-(-int((w.ends - w.starts).max()) // w.gap) for w in windows]
    return _maxima(x, pooled_shape(x, windows), widths, [w.gap for w in windows], bounds)


def _max_pool_backward(
    grad: Tensor, x: Tensor, indices: Tensor, windows: Sequence[Windows]
) -> Tensor:
    """Each pixel asks the windows that cover it whether it was their maximum."""
    expect_floats(x, grad)
    expect(indices.dtype == torch.int64, "int64 indices")
    expect(grad.shape == indices.shape == pooled_shape(x, windows), "the output's shape")
    axes, out = len(windows), empty_as(x, x.shape)
    firsts = [w.ends.searchsorted(np.arange(w.size), "right") for w in windows]
    lasts = [w.starts.searchsorted(np.arange(w.size), "right") for w in windows]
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
        {
            "place": ramp(dense_strides(x.shape[-axes:])),
            **per_axis("first", firsts),
            **per_axis("last", lasts),
            **_numbered("stride", grad.stride()[-axes:]),
            **_numbered("index_stride", indices.stride()[-axes:]),
        },
        math.prod(int((last - first).max()) for first, last in zip(firsts, lasts, strict=True)),
    )
    return out


@in_2d_and_3d("max_pool{}d_with_indices")
def max_pool(axes: int, x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return _max_pool(x, sliding(axes, x, *options))


@in_2d_and_3d("max_pool{}d_with_indices_backward")
def max_pool_backward(axes: int, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    return _max_pool_backward(grad, x, options[-1], sliding(axes, x, *options[:-1]))


@in_2d_and_3d("adaptive_max_pool{}d")
def adaptive_max_pool(axes: int, x: Tensor, counts: Sizes) -> tuple[Tensor, Tensor]:
    expect_floats(x)
    return _max_pool(x, adaptive(axes, x, counts))


@in_2d_and_3d("adaptive_max_pool{}d_backward")
def adaptive_max_pool_backward(axes: int, grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    return _max_pool_backward(grad, x, indices, adaptive(axes, x, grad.shape[-axes:]))


@in_2d_and_3d("fractional_max_pool{}d")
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
    return _maxima(x, (*planes, *counts), window, [1] * axes, bounds, bundle=False)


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


@in_2d_and_3d("fractional_max_pool{}d_backward")
def fractional_max_pool_backward(axes: int, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    return _spread("fractional_max_pool", grad, options[-1], x.shape[-axes:], "sum")


@in_2d_and_3d("max_unpool{}d")
def max_unpool(axes: int, x: Tensor, indices: Tensor, sizes: Sizes, *window: Sizes) -> Tensor:
    expect(len(sizes) == axes and all(len(given) == axes for given in window), f"{axes} sizes")
    expect(not window or min(window[0]) > 0, "strides above zero")
    return _spread("max_unpool", x, indices, sizes, "set")
