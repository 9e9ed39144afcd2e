"""Cumulative sums, products and extremes."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opshim.impls.opencl.codegen.loops import each
from opshim.impls.opencl.codegen.operands import across, coordinate, source, target, write
from opshim.impls.opencl.kernels._checks import (
    accumulator,
    at_least_1d,
    converted,
    expect,
    expect_floats,
)
from opshim.impls.opencl.kernels.reductions import total_dtype
from opshim.impls.opencl.runtime.api import aten, empty, kernel, limits
from opshim.impls.opencl.runtime.programs import fill_in
from opshim.impls.shapes import resized, wrap_dim

_CHUNK = 32


class Monoid(NamedTuple):
    identity: str
    combine: str  # of `total` and the later `value`


SUM = Monoid("0", "total + value")
_PRODUCT = Monoid("1", "total * value")
_MAXIMUM = Monoid("ACC_LOWEST", "IS_NAN(value) || value >= total ? value : total")
_MINIMUM = Monoid("ACC_HIGHEST", "IS_NAN(value) || value <= total ? value : total")
_LOG_SUM = Monoid(
    "-INFINITY",
    "total == value && isinf(value) ? value"
    " : fmax(total, value) + log1p(exp(-fabs(total - value)))",
)


def scan(x: Tensor, dim: int, monoid: Monoid, dtype: torch.dtype, compute: torch.dtype) -> Tensor:
    """Total each chunk of a line, scan those totals, then sweep each chunk from its carry."""
    dim, out = wrap_dim(dim, x.dim()), empty(x.shape, dtype)
    x = at_least_1d(x)
    count = x.shape[dim]
    chunks = resized(x.shape, dim, -(-count // _CHUNK))

    def sweep(into: Tensor, carries: Tensor, running: bool) -> None:
        each(
            chunks,
            fill_in("kernels/scan.cl", size=_CHUNK, **monoid._asdict()),
            compute=compute,
            vectorize=False,
            steps=2 * _CHUNK,
            x=source(x, across(x, dim)),
            out=target(into, across(into, dim)),
            carries=source(carries, across(carries, dim)),
            chunk=coordinate(dim, x.dim()),
            stride=x.stride(dim),
            out_stride=into.stride(dim),
            carry_stride=carries.stride(dim),
            count=count,
            running=running,
        )

    carries = empty([0] * x.dim(), compute)
    if chunks[dim] > 1:
        totals = empty(chunks, compute)
        sweep(totals, carries, running=False)
        carries = scan(totals, dim, monoid, compute, compute)
    sweep(at_least_1d(out), carries, running=True)
    return out


def _running(monoid: Monoid, x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    dtype = total_dtype(x, dtype)
    expect(dtype != torch.bool, "a result that holds numbers")
    # The CPU runs float32 totals in double, where a product can come back from beyond its range.
    compute = torch.float64 if dtype == torch.float32 and limits().fp64 else accumulator(dtype)
    return scan(converted(x, dtype), dim, monoid, dtype, compute)


kernel(aten.cumsum.default)(partial(_running, SUM))
kernel(aten.cumprod.default)(partial(_running, _PRODUCT))


@kernel(aten._logcumsumexp.default)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    expect_floats(x)
    return scan(x, dim, _LOG_SUM, x.dtype, accumulator(x.dtype))


def _running_extreme(monoid: Monoid, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    values = scan(x, dim, monoid, x.dtype, accumulator(x.dtype))
    # The index is that of the latest element to have matched the running extreme.
    records = empty(x.shape, torch.int64)
    each(
        x.shape,
        "out = IS_NAN(x) || x == best ? position : 0;",
        out=write(records),
        x=x,
        best=values,
        position=coordinate(wrap_dim(dim, x.dim()), x.dim()),
    )
    return values, scan(records, dim, _MAXIMUM, torch.int64, torch.int64)


kernel(aten.cummax.default)(partial(_running_extreme, _MAXIMUM))
kernel(aten.cummin.default)(partial(_running_extreme, _MINIMUM))
