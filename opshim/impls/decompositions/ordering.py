"""What follows from sorting: ranks, searches, distinct values and counts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opshim.impls.decompositions.common import INF, need, need_all, need_within, pick, promote, real
from opshim.impls.decompositions.registry import decomposes
from opshim.impls.shapes import wrap_dim

Pair = tuple[Tensor, Tensor]


def _sorted(x: Tensor, dim: int) -> tuple[Tensor, Tensor, int]:
    need(x.dtype != torch.bool, "numbers")
    dim, x = wrap_dim(dim, x.dim()), torch.atleast_1d(x)
    need(x.shape[dim], "an element to choose")
    if not x.is_floating_point():
        return *x.sort(dim=dim, stable=True), dim
    # A device may put a NaN anywhere. So NaNs go last first, and then sort as infinities.
    nans_last = (x != x).long().sort(dim=dim, stable=True).indices
    keys = pick(x != x, INF, x).gather(dim, nans_last)
    order = nans_last.gather(dim, keys.sort(dim=dim, stable=True).indices)
    return x.gather(dim, order), order, dim


def _shaped(found: Pair, x: Tensor, dim: int, keepdim: bool) -> Pair:
    values, places = (item if keepdim and x.dim() else item.squeeze(dim) for item in found)
    return values, places


def _median(skips_nan: bool, x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    values, order, dim = _sorted(x, dim)
    numbers = (values == values).long().sum(dim, keepdim=True)
    rank = (numbers - 1).clamp(min=0) // 2
    if skips_nan:
        need_all(numbers > 0, "a number in each slice, as the place of a NaN is arbitrary")
    else:
        # NaNs sort last, so the first of them follows the numbers.
        rank = torch.where(numbers < values.shape[dim], numbers, rank)
    return _shaped((values.gather(dim, rank), order.gather(dim, rank)), x, dim, keepdim)


def _median_of_all(skips_nan: bool, x: Tensor) -> Tensor:
    return _median(skips_nan, x.reshape(-1), 0)[0]


for _name, _skips_nan in (("median", False), ("nanmedian", True)):
    decomposes(f"{_name}.dim")(real(partial(_median, _skips_nan)))
    decomposes(_name)(real(partial(_median_of_all, _skips_nan)))


@decomposes("kthvalue")
@real
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    values, order, dim = _sorted(x, dim)
    need(1 <= k <= values.shape[dim], "k in range")
    value = values.narrow(dim, k - 1, 1)
    # Which of equal values the CPU points at is an accident of its algorithm.
    need_all((values == value).long().sum(dim) == 1, "a value that occurs once")
    return _shaped((value, order.narrow(dim, k - 1, 1)), x, dim, keepdim)


@decomposes("searchsorted.Tensor", "searchsorted.Scalar")
@real
def searchsorted(
    sequence: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    need(side in (None, "right") or (side == "left" and not right), "one side")
    right = right or side == "right"
    dtype, (sequence, values) = promote(sequence, values)
    need(dtype != torch.bool and sequence.dim(), "a sequence of numbers")
    if sequence.dim() > 1:
        need(sequence.shape[:-1] == values.shape[:-1], "one sequence for each row of values")
    length = sequence.shape[-1]
    if sorter is not None:
        need(sorter.shape == sequence.shape and sorter.dtype == torch.int64, "a matching sorter")
        need_within(sorter, 0, length)
        sequence = sequence.gather(-1, sorter)
    wanted = values.reshape(-1) if sequence.dim() == 1 else values
    # The CPU's own bisection, so that NaNs and unsorted input give its answers too.
    start = torch.zeros_like(wanted, dtype=torch.int64)
    end = start + length
    for _ in range(length.bit_length()):
        middle = (start + end) // 2
        seen = sequence.gather(-1, middle.clamp(max=length - 1))
        before = (seen > wanted if right else seen >= wanted) | (start == end)
        start, end = torch.where(before, start, middle + 1), torch.where(before, middle, end)
    return start.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64)


@decomposes("bucketize.Tensor", "bucketize.Scalar")
def bucketize(values: Any, boundaries: Tensor, **options: Any) -> Tensor:
    need(boundaries.dim() == 1, "a vector of boundaries")
    return searchsorted(boundaries, values, **options)


def _runs(flat: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For runs of equal neighbours: their values, each element's run, and their lengths."""
    begins = torch.cat([flat.new_ones(1, dtype=torch.bool), flat[1:] != flat[:-1]])
    starts = begins.nonzero().reshape(-1)
    ends = torch.cat([starts[1:], starts.new_full((1,), flat.numel())])
    return flat.index_select(0, starts), begins.long().cumsum(0) - 1, ends - starts


@decomposes("_unique2")
@real
def unique(
    x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    need(x.numel() and x.dtype != torch.bool, "numbers")
    ordered, order = x.reshape(-1).sort(stable=True)
    values, run, counts = _runs(ordered)
    inverse = run.new_empty(0)
    if return_inverse or return_counts:
        inverse = run.scatter(0, order, run).reshape(x.shape)
    return values, inverse, counts if return_counts else run.new_empty(0)


@decomposes("_unique")
def unique_without_counts(x: Tensor, sorted: bool = True, return_inverse: bool = False) -> Pair:
    return unique(x, sorted, return_inverse)[:2]


@decomposes("unique_consecutive")
@real
def unique_consecutive(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    need(x.numel() and (dim is None or (dim == 0 and x.dim() == 1)), "single elements to compare")
    values, run, counts = _runs(x.reshape(-1))
    inverse = run.reshape(x.shape) if return_inverse else run.new_empty(0)
    return values, inverse, counts if return_counts else run.new_empty(0)


@decomposes("bincount")
@real
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    need(not x.is_floating_point() and x.dtype != torch.bool, "integers")
    need(x.dim() == 1 and x.numel() and minlength >= 0, "a vector")
    x = x.long()
    if weights is None:
        weights = torch.ones_like(x)
    else:
        need(weights.shape == x.shape and weights.dtype == torch.float32, "float32 weights")
    need_all(x >= 0, "no negative value")
    return weights.new_zeros(max(int(x.amax()) + 1, minlength)).scatter_add(0, x, weights)


@decomposes("isin.Tensor_Scalar", "isin.Scalar_Tensor", "isin.Tensor_Tensor")
@real
def isin(elements: Any, tests: Any, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    given = [torch.result_type(x, x) for x in (elements, tests)]
    need(torch.bool not in given, "numbers")
    _, (elements, tests) = promote(elements, tests)
    tests = tests.reshape(-1)
    if tests.numel() <= 16:
        found = (elements.unsqueeze(-1) == tests).any(-1)
    else:
        # A NaN would mislead the search, and equals nothing.
        need_all(tests == tests, "no NaN")
        tests = tests.sort().values
        place = searchsorted(tests, elements)
        found = tests[pick(place < tests.numel(), place, 0).reshape(-1)].view_as(place) == elements
    return ~found if invert else found
