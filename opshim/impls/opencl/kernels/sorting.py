"""Sort, top-k, and the statistics that pick by rank."""

from functools import partial

import torch
from torch import Tensor

from opshim.impls.opencl.codegen.loops import each
from opshim.impls.opencl.codegen.operands import across, coordinate, source, write
from opshim.impls.opencl.kernels._checks import at_least_1d, expect
from opshim.impls.opencl.kernels._sort import merge_sort
from opshim.impls.opencl.kernels.reductions import Reduction
from opshim.impls.opencl.runtime.api import aten, empty, kernel
from opshim.impls.shapes import resized, wrap_dim

Pair = tuple[Tensor, Tensor]

_NUMBERS = """int numbers = 0;
for (int high = count; numbers < high;) {
    const int middle = (numbers + high) >> 1;
    if (IS_NAN(sorted_get(middle * stride))) high = middle; else numbers = middle + 1;
}"""
_MEDIAN = f"{_NUMBERS} const int rank = numbers < count ? numbers : (count - 1) / 2;"
_NAN_MEDIAN = f"{_NUMBERS} const int rank = ((numbers ? numbers : count) - 1) / 2;"
_MODE = "const int rank = commonest;"
# How many equal values end at this place. NaN equals nothing.
_RUN = """const T_sorted_C value = sorted_get(place * stride);
int first = IS_NAN(value) ? place : 0;
for (int high = place; first < high;) {
    const int middle = (first + high) >> 1;
    if (sorted_get(middle * stride) < value) first = middle + 1; else high = middle;
}
run = place - first + 1;"""


def _first(x: Tensor, dim: int, descending: bool, keep: int | None = None) -> Pair:
    values, indices = merge_sort(at_least_1d(x), wrap_dim(dim, x.dim()), descending, keep)
    return (values, indices) if x.dim() else (values.view(()), indices.view(()))


@kernel(aten.sort.stable)
def sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Pair:
    return _first(x, dim, descending)


@kernel(aten.topk.default)
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, ordered: bool = True) -> Pair:
    expect(x.dtype != torch.bool, "numbers")
    expect(0 <= k <= at_least_1d(x).shape[wrap_dim(dim, x.dim())], "no more than there are")
    return _first(x, dim, largest, k if x.dim() else 1)


def _commonest(values: Tensor, dim: int) -> Tensor:
    """Where the first of the longest runs of equal values ends, in each sorted line."""
    runs = empty(values.shape, torch.int32)
    each(
        values.shape,
        _RUN,
        vectorize=False,
        steps=values.shape[dim].bit_length(),
        run=write(runs),
        sorted=source(values, across(values, dim)),
        place=coordinate(dim, values.dim()),
        stride=values.stride(dim),
    )
    return runs.argmax(dim, keepdim=True)


def _ranked(choose: str, x: Tensor, dim: int = -1, keepdim: bool = False, k: int = 0) -> Pair:
    """The element whose `rank` in sorted order the C statements `choose`, and its index."""
    rows = Reduction(x, dim, keepdim)
    expect(rows.count and k <= rows.count, "enough elements to choose from")
    dim = wrap_dim(dim, x.dim())
    values, order = merge_sort(at_least_1d(x), dim, keep=k or None)
    out, index = empty(rows.shape, x.dtype), empty(rows.shape, torch.int64)
    shape = resized(values.shape, dim, 1)
    each(
        shape,
        f"{choose} out = sorted_get(rank * stride); index = order_get(rank * stride);",
        vectorize=False,
        out=write(out.view(shape)),
        index=write(index.view(shape)),
        sorted=source(values, across(values, dim)),
        order=source(order, across(order, dim)),
        stride=values.stride(dim),
        count=values.shape[dim],
        more={"commonest": _commonest(values, dim)} if choose == _MODE else None,
    )
    return out, index


@kernel(aten.kthvalue.default)
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    expect(k > 0 and x.dtype != torch.bool, "numbers, and a rank from 1 on")
    return _ranked("const int rank = count - 1;", x, dim, keepdim, k)


def _median(choose: str, x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    expect(x.dtype != torch.bool, "numbers")
    return _ranked(choose, x, dim, keepdim)


def _overall_median(choose: str, x: Tensor) -> Tensor:
    if not x.numel() and x.is_floating_point():
        return empty((), x.dtype).fill_(torch.nan)
    return _median(choose, x.reshape(-1), 0)[0]


kernel(aten.median.dim)(partial(_median, _MEDIAN))
kernel(aten.nanmedian.dim)(partial(_median, _NAN_MEDIAN))
kernel(aten.median.default)(partial(_overall_median, _MEDIAN))
kernel(aten.nanmedian.default)(partial(_overall_median, _NAN_MEDIAN))
kernel(aten.mode.default)(partial(_ranked, _MODE))
