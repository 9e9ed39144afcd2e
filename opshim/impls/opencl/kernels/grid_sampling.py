"""`grid_sample`. One kernel lists the pixels and weights for each grid point; the rest are sums."""

import math
from typing import Any

import torch
from torch import Tensor

from opshim.impls.opencl.codegen.folds import fold, sums
from opshim.impls.opencl.codegen.loops import each
from opshim.impls.opencl.codegen.operands import coordinate, source, write
from opshim.impls.opencl.kernels._checks import accumulator, expect, expect_floats
from opshim.impls.opencl.kernels._gather import Lines, scatter
from opshim.impls.opencl.kernels._windows import in_2d_and_3d
from opshim.impls.opencl.runtime.api import empty, zeros
from opshim.impls.opencl.runtime.programs import read_sources

# Pixels along each axis, by torch's number for the mode: linear, nearest, cubic.
_WIDTHS = (2, 1, 4)
_SAMPLE = "(place < area ? x_get((int)place * stride) : 0)"


def _taps(axes: int, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Any:
    """Over (batch, channel, grid point, tap): the places, the weights, and the weights' derivatives
    by each of the grid's coordinates. A tap outside has the place `area`."""
    expect_floats(x, grid)
    expect(x.dim() == grid.dim() == axes + 2 and grid.shape[-1] == axes, f"{axes} coordinates")
    expect(x.shape[0] == grid.shape[0] and all(x.shape[2:]), "an image for each grid")
    expect(0 <= mode < (3 if axes == 2 else 2) and 0 <= padding < 3, "a known mode")
    compute, points = accumulator(x.dtype), math.prod(grid.shape[1:-1])
    shape = (x.shape[0], 1, points, _WIDTHS[mode] ** axes)
    places, (weights, *slopes) = empty(shape, torch.int64), empty((1 + axes, *shape), compute)
    coordinates = grid.reshape(x.shape[0], 1, points, 1, axes).unbind(-1)
    # The grid lists the innermost axis first.
    body = "int rest = tap, pixel, scale = 1; bool inside = true;\n"
    for k in range(axes):
        body += f"""
        const Dual w{k} = tap_along(at{k}, rest % width, size{k}, mode, padding, corners, &pixel);
        place += pixel * scale; inside &= pixel >= 0; scale *= size{k}; rest /= width;"""
    for name, varied in (("weight", None), *((f"slope{k}", k) for k in range(axes))):
        factors = (f"w{k}.{'slope' if k == varied else 'value'}" for k in range(axes))
        # At a coordinate that is not finite, the CPU gives NaN for an image and 0 for a volume.
        body += f"\nif (inside || {int(axes == 2)}) {name} = {' * '.join(factors)};"
    each(
        shape,
        f"{body}\nif (!inside) place = scale;",
        compute=compute,
        helpers=read_sources("kernels/grid_sampling.cl"),
        vectorize=False,
        place=write(places),
        weight=write(weights),
        tap=coordinate(3, 4),
        width=_WIDTHS[mode],
        mode=mode,
        padding=padding,
        corners=corners,
        more={
            **{f"slope{k}": write(slope) for k, slope in enumerate(slopes)},
            **{f"at{k}": at for k, at in enumerate(coordinates)},
            **{f"size{k}": x.shape[-1 - k] for k in range(axes)},
        },
    )
    return [places, weights, *slopes]


def _weighted_sum(
    out: Tensor, x: Tensor, places: Tensor, dims: list[int], **factors: Tensor
) -> None:
    flat = x.flatten(2)
    fold(
        (*x.shape[:2], *places.shape[2:]),
        dims,
        sums(total=" * ".join([_SAMPLE, *factors])),
        inner={"place": places, "x": source(flat, [*flat.stride()[:2], 0, 0]), **factors},
        outer={"out": write(out), "area": flat.shape[2], "stride": flat.stride(2)},
        finish="out = total;",
        compute=accumulator(x.dtype),
    )


@in_2d_and_3d("grid_sampler_{}d")
def grid_sample(axes: int, x: Tensor, grid: Tensor, *settings: Any) -> Tensor:
    places, weights, *_ = _taps(axes, x, grid, *settings)
    out = empty((*x.shape[:2], *grid.shape[1:-1]), x.dtype)
    _weighted_sum(out.flatten(2).unsqueeze(3), x, places, [3], weight=weights)
    return out


@in_2d_and_3d("grid_sampler_{}d_backward")
def grid_sample_backward(axes: int, grad: Tensor, x: Tensor, grid: Tensor, *rest: Any) -> Any:
    *settings, mask = rest
    places, weights, *slopes = _taps(axes, x, grid, *settings)
    expect(grad.shape == (*x.shape[:2], *grid.shape[1:-1]), "a gradient of the output's shape")
    grad, of_grid = grad.flatten(2).unsqueeze(3), empty(grid.shape, grid.dtype)
    columns = of_grid.view(*places.shape[:3], 1, axes).unbind(-1)
    for column, slope in zip(columns, slopes, strict=True):
        _weighted_sum(column, x, places, [1, 3], slope=slope, grad=grad)
    if not mask[0]:
        return None, of_grid
    area = math.prod(x.shape[2:])
    totals = zeros((*x.shape[:2], area), weights.dtype)
    shares = (grad * weights).flatten(2)
    scatter("grid_sample", Lines.along(totals, 2), 2, places.flatten(2), shares, "sum", area)
    return totals.view(x.shape).to(x.dtype), of_grid
