"""Flip, roll, triangles, and the sums that undo overlapping views."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from opshim.impls.opencl.codegen.loops import each
from opshim.impls.opencl.codegen.operands import across, coordinate, ramp, source, write
from opshim.impls.opencl.kernels._checks import accumulator, expect
from opshim.impls.opencl.runtime.api import aten, empty, empty_like, kernel
from opshim.impls.shapes import resized, wrap_dim


@kernel(aten.flip.default)
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    flipped = {wrap_dim(d, x.dim()) for d in dims}
    expect(len(flipped) == len(dims), "each dimension once")
    strides = [-stride if d in flipped else stride for d, stride in enumerate(x.stride())]
    corner = sum((1 - n) * min(stride, 0) for n, stride in zip(x.shape, strides, strict=True))
    out = empty_like(x)
    each(x.shape, "out = x_get(corner);", out=write(out), x=source(x, strides), corner=corner)
    return out


@kernel(aten.roll.default)
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    expect(shifts and len(shifts) == max(len(dims), 1), "a shift for each dimension")
    if not dims:
        return roll(x.reshape(-1), shifts, [0]).view(x.shape)
    expect(x.dim(), "a dimension to roll")
    for shift, given in zip(shifts, dims, strict=True):
        dim, out = wrap_dim(given, x.dim()), empty(x.shape, x.dtype)
        each(
            x.shape,
            "out = x_get((position - shift + (position < shift ? size : 0)) * stride);",
            out=write(out),
            x=source(x, across(x, dim)),
            position=coordinate(dim, x.dim()),
            shift=shift % max(x.shape[dim], 1),
            size=x.shape[dim],
            stride=x.stride(dim),
        )
        x = out
    return x


def _triangle(side: int, x: Tensor, diagonal: int = 0) -> Tensor:
    expect(x.dim() >= 2, "matrices")
    out = empty(x.shape, x.dtype)
    each(
        x.shape,
        "out = height >= least ? x : 0;",
        out=write(out),
        x=x,
        height=ramp([-side, side]),
        least=side * max(-x.shape[-2], min(diagonal, x.shape[-1])),
    )
    return out


kernel(aten.triu.default)(partial(_triangle, 1))
kernel(aten.tril.default)(partial(_triangle, -1))


@kernel(aten.unfold_backward.default)
def unfold_backward(grad: Tensor, shape: Sequence[int], dim: int, size: int, step: int) -> Tensor:
    if not shape:
        return unfold_backward(grad.unsqueeze(0), [1], dim, size, step).view(())
    dim, out = wrap_dim(dim, len(shape)), empty(shape, grad.dtype)
    expect(step > 0 and 0 <= size <= shape[dim], "windows that fit the input")
    count = (shape[dim] - size) // step + 1
    expect(list(grad.shape) == [*resized(shape, dim, count), size], "a gradient for each window")
    each(
        shape,
        """C total = 0;
        for (int i = max(position - size + pace, 0) / pace; i <= min(position / pace, last); i++)
            total += grad_get(i * stride + (position - i * pace) * inner_stride);
        out = total;""",
        compute=accumulator(grad.dtype),
        vectorize=False,
        steps=min(size // step, count),
        out=write(out),
        grad=source(grad, across(grad, dim)[:-1]),
        position=coordinate(dim, len(shape)),
        stride=grad.stride(dim),
        inner_stride=grad.stride(-1),
        size=size,
        pace=step,
        last=count - 1,
    )
    return out
