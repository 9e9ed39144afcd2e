"""Filling, cloning, joining, and ranges."""

import itertools
import math
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from opshim.impls.opencl.codegen import tensor_lists
from opshim.impls.opencl.codegen.elementwise import elementwise, move
from opshim.impls.opencl.kernels._checks import expect
from opshim.impls.opencl.kernels.transfers import copy
from opshim.impls.opencl.runtime.api import aten, bits_dtype, empty, kernel, limits, program, scalar
from opshim.impls.opencl.runtime.layout import broadcast_shape
from opshim.impls.shapes import wrap_dim

_FEW_PARTS = 3
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@kernel(aten.fill_.Scalar, aten.fill_.Tensor, any_dtype=True)
def fill_(x: Tensor, value: Any) -> Tensor:
    expect(not isinstance(value, Tensor) or not value.dim(), "a value without dimensions")
    # Unlike other writes, a fill may go to an expanded tensor.
    distinct = x
    if 0 in x.stride() and x.numel():
        sizes = [size if stride else 1 for size, stride in zip(x.shape, x.stride(), strict=True)]
        distinct = x.as_strided(sizes, x.stride())
    if isinstance(value, Tensor) and not value.is_cpu:
        copy(distinct, value)
        return x
    # The CPU converts the number, with its own rounding and overflow checks.
    element = torch.empty((), dtype=x.dtype, device="cpu").fill_(value)
    if x.element_size() > 8:
        copy(distinct, element.to(x.device))
    else:
        move(distinct, int(element.view(bits_dtype(x.dtype))))
    return x


@kernel(aten.zero_.default, any_dtype=True)
def zero_(x: Tensor) -> Tensor:
    return fill_(x, 0)


@kernel(aten.cat.default, any_dtype=True)
def cat(tensors: list[Tensor], dim: int = 0) -> Tensor:
    expect(tensors and all(t.dim() for t in tensors), "tensors with dimensions")
    if any(t.is_cpu for t in tensors):
        raise RuntimeError("Expected all tensors to be on the same device, but cat found the CPU")
    dtype = reduce(torch.promote_types, dict.fromkeys(t.dtype for t in tensors))
    # Torch lets an empty vector join tensors of any shape.
    parts = [t for t in tensors if t.shape != (0,)]
    if not parts:
        return empty((0,), dtype)
    shape = list(parts[0].shape)
    dim = wrap_dim(dim, len(shape))
    others = {(t.dim(), t.shape[:dim], t.shape[dim + 1 :]) for t in parts}
    expect(len(others) == 1, "sizes that match")
    shape[dim] = sum(t.shape[dim] for t in parts)
    strides = None
    order = _CHANNELS_LAST.get(len(shape))
    if order and all(t.is_contiguous(memory_format=order) and not t.is_contiguous() for t in parts):
        strides = torch.empty(shape, device="meta", memory_format=order).stride()
    result = empty(shape, dtype, strides)
    plain = all(t.dtype == dtype and t.is_contiguous() for t in parts)
    if len(parts) > _FEW_PARTS and plain and not strides and not dtype.is_complex:
        _join(result, [t for t in parts if t.numel()], dim)
        return result
    for place, part in zip(result.split([t.shape[dim] for t in parts], dim), parts, strict=True):
        copy(place, part)
    return result


_JOIN = tensor_lists.Job(
    body="joined[start + i / run * row + i % run] = x;",
    read=("x",),
    ints=("start", "run", "row"),
    shared=("joined",),
)


def _join(result: Tensor, parts: list[Tensor], dim: int) -> None:
    """Joins many contiguous tensors in a launch or two."""
    if parts:
        bits = bits_dtype(result.dtype)
        runs = [math.prod(t.shape[dim:]) for t in parts]
        starts = list(itertools.accumulate(runs, initial=0))
        ints = (starts, runs, [starts[-1]] * len(parts))
        tensor_lists.run(_JOIN, {"x": parts, "joined": result.view(bits)}, None, ints, bits)


def _sequence(out: Tensor, count: int, start: Any, end: Any, step: Any, halfway: int) -> Tensor:
    """Counts up from `start` until `halfway`, and from there on back from `end`."""
    expect(out.dtype is not torch.bool, "a range of numbers")
    if out.numel() != count:
        out.resize_(count)
    result = out if out.is_contiguous() else empty(out.shape, out.dtype)
    wide = torch.int64 if isinstance(step, int) else torch.float32
    if wide is torch.float32 and limits().fp64:
        wide = torch.float64
    bounds = (scalar(v, wide) for v in (start, end, step))
    program("kernels/sequence.cl", T=out.dtype, W=wide).each(
        "sequence", count, result, count, halfway, *bounds
    )
    return out if result is out else out.copy_(result)


@kernel(aten.arange.start_out)
def arange(start: Any, end: Any, step: Any = 1, *, out: Tensor) -> Tensor:
    bounds = (start, end, step)
    expect(step and all(map(math.isfinite, bounds)) and (end - start) * step >= 0, "a finite range")
    if out.is_floating_point():
        count = math.ceil((end - start) / step)
        return _sequence(out, count, start, end, float(step), count)
    expect(all(not isinstance(v, float) or v.is_integer() for v in bounds), "whole bounds")
    count = len(range(int(start), int(end), int(step)))
    return _sequence(out, count, start, end, int(step), count)


@kernel(aten.linspace.out)
def linspace(start: Any, end: Any, steps: int, *, out: Tensor) -> Tensor:
    expect(steps >= 0 and complex not in (type(start), type(end)), "real bounds and a count")
    if not out.is_floating_point():
        start, end = int(start), int(end)
    step = (end - start) / max(steps - 1, 1)
    return _sequence(out, steps, start, end, step, max(steps // 2, 1))


@kernel(aten.logspace.out)
def logspace(start: Any, end: Any, steps: int, base: float = 10.0, *, out: Tensor) -> Tensor:
    expect(out.is_floating_point() and limits().fp64, "floats, and float64 for the exponents")
    exponents = linspace(start, end, steps, out=empty((max(steps, 0),), torch.float64))
    if out.numel() != steps:
        out.resize_(steps)
    return elementwise("pow(b, e)", {"e": exponents.view(out.shape), "b": base}, out=out)


@kernel(aten.eye.out, aten.eye.m_out, any_dtype=True)
def eye(rows: int, columns: int | None = None, *, out: Tensor) -> Tensor:
    shape = (rows, rows if columns is None else columns)
    expect(min(shape) >= 0, "no negative size")
    fill_(zero_(out.resize_(shape)).diagonal(), 1)
    return out


@kernel(aten.complex.default)
def make_complex(real: Tensor, imaginary: Tensor) -> Tensor:
    expect(
        real.dtype == imaginary.dtype in (torch.float32, torch.float64), "parts of one precision"
    )
    result = empty(broadcast_shape([real, imaginary]), real.dtype.to_complex())
    for place, part in zip(torch.view_as_real(result).unbind(-1), (real, imaginary), strict=True):
        copy(place, part)
    return result


@kernel(aten.polar.default)
def polar(length: Tensor, angle: Tensor) -> Tensor:
    expect(length.dtype == angle.dtype, "a length and an angle of one dtype")
    return make_complex(length * angle.cos(), length * angle.sin())
