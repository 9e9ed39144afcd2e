"""Binary search, and what follows from it and from sorting: buckets, counts and unique values."""

import math
from typing import Any

import torch
from torch import Tensor

from opshim.impls.opencl.codegen.loops import each
from opshim.impls.opencl.codegen.operands import across, coordinate, source, write
from opshim.impls.opencl.kernels._checks import (
    accumulator,
    expect,
    expect_alike,
    expect_floats,
    expect_indices,
)
from opshim.impls.opencl.kernels._gather import Lines, filled, gather, scatter
from opshim.impls.opencl.kernels._sort import merge_sort
from opshim.impls.opencl.kernels.masks import masked_select, nonzero
from opshim.impls.opencl.kernels.scans import SUM, scan
from opshim.impls.opencl.runtime.api import aten, empty, kernel, zeros

Triple = tuple[Tensor, Tensor, Tensor]


def _search(out: Tensor, edges: Tensor, passes: str, result: str = "low", **more: Any) -> Tensor:
    """Sets `out` to `result`, in which `low` counts the leading edges for which `passes` holds."""
    last = edges.dim() - 1
    each(
        out.shape,
        f"""int low = 0;
        for (int high = count; low < high;) {{
            const int middle = low + (high - low) / 2;
            const T_edges_C edge = edges_get(middle * stride);
            if ({passes}) low = middle + 1; else high = middle;
        }}
        out = {result};""",
        vectorize=False,
        out=write(out),
        edges=source(edges, across(edges, last) if last else ()),
        stride=edges.stride(last),
        count=edges.shape[last],
        more=more,
    )
    return out


@kernel(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    edges: Tensor,
    x: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    expect(side in (None, "right") or (side == "left" and not right), "one side")
    expect_alike(edges)
    dtype = torch.result_type(edges, x)
    expect(dtype != torch.bool, "numbers")
    edges = edges.to(dtype)
    x = x.to(dtype) if isinstance(x, Tensor) else filled(edges, x, ())
    last = edges.dim() - 1
    matches = last > 0 and x.dim() == edges.dim() and x.shape[:-1] == edges.shape[:-1]
    expect(last == 0 or matches, "a vector of edges, or one for each row")
    if sorter is not None:
        expect(sorter.shape == edges.shape and sorter.dtype == torch.int64, "an order of the edges")
        edges = gather("searchsorted", empty(edges.shape, dtype), Lines.along(edges, last), sorter)
    out = empty(x.shape, torch.int32 if out_int32 else torch.int64)
    # The comparisons are negated so that NaN goes last, as on the CPU.
    passes = "right ? !(edge > x) : !(edge >= x)"
    return _search(out, edges, passes, x=x, right=right or side == "right")


@kernel(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(x: Tensor | float, edges: Tensor, **options: Any) -> Tensor:
    expect(edges.dim() == 1, "a vector of edges")
    return searchsorted(edges, x, **options)


@kernel(aten.isin.Tensor_Tensor)
def isin(
    x: Tensor, members: Tensor, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    expect(torch.bool not in (x.dtype, members.dtype), "numbers")
    dtype = torch.result_type(x, members)
    edges, _ = merge_sort(members.to(dtype).reshape(-1), 0)
    found = "(low < count && edges_get(low * stride) == x) != invert"
    return _search(
        empty(x.shape, torch.bool), edges, "edge < x", found, x=x.to(dtype), invert=invert
    )


@kernel(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    expect_indices(repeats)
    expect(repeats.dim() == 1, "a vector of counts")
    if not repeats.numel():
        return empty((0,), repeats.dtype)
    ends = scan(repeats, 0, SUM, torch.int64, torch.int64)
    size = int(ends[-1]) if output_size is None else output_size
    each(
        repeats.shape,
        "(void)CHECK(repeats >= 0 && total == size);",
        checks="repeat_interleave: repeats must not be negative, and must add up to output_size",
        repeats=repeats,
        total=ends[-1],
        size=size,
    )
    return _search(empty((size,), repeats.dtype), ends, "edge <= x", x=coordinate(0, 1))


def positions(count: int) -> Tensor:
    out = empty((count,), torch.int64)
    each(out.shape, "out = position;", out=write(out), position=coordinate(0, 1))
    return out


def _tally(bins: Tensor, size: int) -> Tensor:
    """How often each number below `size` occurs. A scatter would count a full bin one by one."""
    bounds = searchsorted(merge_sort(bins, 0)[0], positions(size + 1))
    return bounds[1:] - bounds[:-1]


@kernel(aten.bincount.default, replay=False)
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    expect(not x.is_floating_point() and x.dtype != torch.bool and x.dim() == 1, "integers")
    expect(minlength >= 0, "a length that is not negative")
    if not x.numel():
        return zeros((minlength,), torch.int64)
    low, high = torch.stack(x.aminmax()).tolist()
    expect(low >= 0, "integers that are not negative")
    size = max(high + 1, minlength)
    if weights is None:
        return _tally(x, size)
    expect(weights.shape == x.shape, "a weight for each element")
    weights = weights if weights.dtype == torch.float32 else weights.double()
    out = zeros((size,), weights.dtype)
    scatter("bincount", Lines.along(out, 0), 0, x, weights, "sum")
    return out


@kernel(aten.histc.default)
def histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    expect_floats(x)
    expect(x.element_size() >= 4, "float32 or float64")
    if low == high and x.numel():
        low, high = torch.stack(x.aminmax()).tolist()
    if low == high:
        low, high = low - 1, high + 1
    expect(bins > 0 and low < high and math.isfinite(high - low), "bins in a finite range")
    places = empty(x.shape, torch.int64)
    each(
        x.shape,
        """const bool inside = x >= low && x <= high;
        out = inside ? min((int)((x - low) * bins / (high - low)), bins - 1) : bins;""",
        compute=accumulator(x.dtype),
        out=write(places),
        x=x,
        low=float(low),
        high=float(high),
        bins=bins,
    )
    return _tally(places.view(-1), bins).to(x.dtype)


def _runs(flat: Tensor, inverse: bool, counts: bool) -> Triple:
    """The value of each run of equal elements, each element's run, and the runs' lengths."""
    starts = empty(flat.shape, torch.bool).fill_(True)
    starts[1:] = flat[1:] != flat[:-1]
    runs, lengths = empty((0,), torch.int64), empty((0,), torch.int64)
    if inverse:
        runs = starts.cumsum(0) - 1
    if counts:
        firsts = nonzero(starts).view(-1)
        lengths = firsts.diff(append=filled(firsts, flat.numel(), (1,)))
    return masked_select(flat, starts), runs, lengths


@kernel(aten.unique_consecutive.default, replay=False)
def unique_consecutive(
    x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> Triple:
    expect(dim is None or (dim in (0, -1) and x.dim() == 1), "single elements to compare")
    values, runs, lengths = _runs(x.reshape(-1), inverse, counts)
    return values, runs.view(x.shape) if inverse else runs, lengths


@kernel(aten._unique2.default, replay=False)
def unique(x: Tensor, ordered: bool = True, inverse: bool = False, counts: bool = False) -> Triple:
    flat, order = merge_sort(x.reshape(-1), 0)
    values, runs, lengths = _runs(flat, inverse, counts)
    if inverse:
        runs = empty(runs.shape, runs.dtype).scatter_(0, order, runs).view(x.shape)
    return values, runs, lengths


kernel(aten._unique.default, replay=False)(lambda *args: unique(*args)[:2])
