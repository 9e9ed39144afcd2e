"""Cumulative sums, products and extremes."""

from functools import partial

import torch
from torch import Tensor

from opshim.impls.opencl.codegen.loops import each
from opshim.impls.opencl.codegen.operands import coordinate, write
from opshim.impls.opencl.kernels._checks import accumulator, converted, expect, expect_floats
from opshim.impls.opencl.kernels._scan import SUM, Monoid, scan
from opshim.impls.opencl.kernels.reductions import total_dtype
from opshim.impls.opencl.runtime.api import aten, empty, kernel, limits
from opshim.impls.shapes import wrap_dim

_PRODUCT = Monoid("1", "total * value")
_MAXIMUM = Monoid("ACC_LOWEST", "IS_NAN(value) || value >= total ? value : total")
_MINIMUM = Monoid("ACC_HIGHEST", "IS_NAN(value) || value <= total ? value : total")
_LOG_SUM = Monoid(
    "-INFINITY",
    "total == value && isinf(value) ? value"
    " : fmax(total, value) + log1p(exp(-fabs(total - value)))",
)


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
