"""Reading and writing by index, all in terms of `gather` and `scatter`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opshim.backends.faults import repairing
from opshim.impls.decompositions.common import (
    aten,
    floating,
    need,
    need_all,
    need_within,
    pick,
    real,
    reverse_order,
    spread,
    widen,
)
from opshim.impls.decompositions.registry import decomposes
from opshim.impls.shapes import along, resized, wrap_dim

_INDEX_TYPES = (torch.int64, torch.int32)
_EXACT = 2**24


def _vector(index: Tensor, low: int, high: int, types: Sequence[Any] = _INDEX_TYPES) -> Tensor:
    need(index.dim() <= 1 and index.dtype in types, "a vector of indices")
    need_within(index, low, high)
    return index.reshape(-1).long()


def _slices(
    x: Tensor, dim: int, index: Tensor, source: Tensor
) -> tuple[Tensor, int, Tensor, Tensor]:
    """The arguments of an `index_*` op as those of the matching `scatter`."""
    need(x.dtype == source.dtype and x.dim() == source.dim(), "a source like the target")
    x, source, dim = torch.atleast_1d(x), torch.atleast_1d(source), wrap_dim(dim, x.dim())
    index = _vector(index, 0, x.shape[dim])
    need(list(source.shape) == resized(x.shape, dim, index.numel()), "a slice for each index")
    return x, dim, along(index, dim, x.dim()).expand_as(source), source


def _add_at(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return widen(x).scatter_add(dim, index, widen(source)).to(x.dtype)


@decomposes("index_add")
@real
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    target, dim, index, source = _slices(x, dim, index, source)
    if alpha != 1:
        need(x.is_floating_point() or (type(alpha) is int and x.dtype != torch.bool), "a number")
        source = widen(source) * alpha
    return _add_at(target, dim, index, source).reshape(x.shape)


@decomposes("index_copy")
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    need(index.dtype == torch.int64, "int64 indices")
    return torch.scatter(*_slices(x, dim, index, source)).reshape(x.shape)


@decomposes("index_reduce")
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    need(reduce in ("prod", "mean", "amax", "amin") and x.dtype != torch.bool, "a known reduction")
    found = scatter_reduce(*_slices(x, dim, index, source), reduce, include_self=include_self)
    return found.reshape(x.shape)


@decomposes("index_fill.int_Scalar", "index_fill.int_Tensor")
@real
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    dim = wrap_dim(dim, x.dim())
    length = x.shape[dim] if x.dim() else 1
    index = _vector(index, -length, length, (torch.int64,))
    hits = spread(torch.ones_like(index), 0, torch.where(index < 0, index + length, index), length)
    return x.masked_fill(along(hits > 0, dim, x.dim()), value)


@decomposes("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    need(x.numel() and x.dim(), "a dimension to select from")
    dim = wrap_dim(dim, x.dim())
    index = _vector(index, 0, x.shape[dim])
    return x.gather(dim, along(index, dim, x.dim()).expand(resized(x.shape, dim, index.numel())))


@decomposes("masked_fill.Scalar", "masked_fill.Tensor")
@real
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    need(mask.dtype == torch.bool, "a boolean mask")
    if isinstance(value, Tensor):
        need(not value.dim(), "a single value")
        value = value.item()
    # The CPU's own conversion, which refuses a value that the type cannot hold.
    value = torch.empty(1, dtype=x.dtype, device="cpu").masked_fill_(_YES, value).item()
    return pick(mask, value, x).contiguous()


_YES = torch.ones(1, dtype=torch.bool, device="cpu")


def _flat_places(x: Tensor, index: Tensor) -> Tensor:
    need(index.dtype == torch.int64, "int64 indices")
    index = _vector(index.reshape(-1), -x.numel(), x.numel())
    return torch.where(index < 0, index + x.numel(), index)


def _put(x: Tensor, places: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    need(values.dtype == x.dtype and values.numel() == places.numel(), "a value for each place")
    write = _add_at if accumulate else torch.scatter
    return write(x.reshape(-1), 0, places.reshape(-1), values.reshape(-1)).view(x.shape)


@decomposes("take")
def take(x: Tensor, index: Tensor) -> Tensor:
    return x.reshape(-1).index_select(0, _flat_places(x, index)).reshape(index.shape)


@decomposes("put")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return _put(x, _flat_places(x, index), source, accumulate)


@decomposes("nonzero")
@real
def nonzero(x: Tensor) -> Tensor:
    places = _true_places(x)
    columns: list[Tensor] = []
    for length in reversed(x.shape):
        rest = places.div(length, rounding_mode="floor") if places.numel() else places
        columns.insert(0, places - rest * length)
        places = rest
    return torch.stack(columns, 1) if columns else places.new_empty(len(places), 0)


def _true_places(x: Tensor) -> Tensor:
    """Where the flattened tensor is not zero. It reads their count from the device."""
    need(x.numel() < _EXACT, "a tensor whose places float32 can count")
    chosen = (x if x.dtype is torch.bool else x != 0).reshape(-1)
    ranks = chosen.float().cumsum(0).long()
    count = int(ranks[-1]) if x.numel() else 0
    # Slot 0 takes all the places that are not chosen.
    slots = ranks.new_zeros(count + 1)
    places = torch.arange(x.numel(), device=x.device)
    return slots.scatter(0, pick(chosen, ranks, 0), places)[1:].clone()


@decomposes("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    need(mask.dtype is torch.bool, "a boolean mask")
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1).index_select(0, _true_places(mask))


@decomposes("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    need(mask.dtype is torch.bool and x.dtype == source.dtype, "a boolean mask and one dtype")
    x, mask = torch.broadcast_tensors(x, mask)
    places = _true_places(mask)
    need(len(places) <= source.numel(), "a value for each place")
    return _put(x, places, source.reshape(-1)[: len(places)], accumulate=False)


@decomposes("index.Tensor")
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """Advanced indexing, as one `index_select` of rows."""
    by_dim: dict[int, Tensor] = {}
    dim = 0
    for each in indices:
        is_mask = each is not None and each.dtype in (torch.bool, torch.uint8)
        if each is not None and is_mask:
            need(each.dim() and each.shape == x.shape[dim : dim + each.dim()], "a mask that fits")
            by_dim.update(enumerate(each.nonzero().to(x.device).unbind(1), dim))
        elif each is not None:
            need(each.dtype in _INDEX_TYPES and dim < x.dim(), "indices that fit")
            need_within(each, -x.shape[dim], x.shape[dim])
            by_dim[dim] = each.to(x.device, torch.int64)
        dim += each.dim() if each is not None and is_mask else 1
    need(by_dim and dim <= x.dim(), "an index for some dimension")
    dims = list(by_dim)
    rows: Any = 0
    for dim, each in by_dim.items():
        rows = rows * x.shape[dim] + torch.where(each < 0, each + x.shape[dim], each)
    others = [dim for dim in range(x.dim()) if dim not in by_dim]
    # Neighbouring indices leave their result in place. Others put it first.
    start = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    before, after = ([x.shape[dim] for dim in part] for part in (others[:start], others[start:]))
    count = math.prod(x.shape[dim] for dim in dims)
    table = x.permute(*others[:start], *dims, *others[start:])
    table = table.reshape(math.prod(before), count, math.prod(after))
    return table.index_select(1, rows.reshape(-1)).view([*before, *rows.shape, *after])


@decomposes("_index_put_impl_")
def index_put(
    x: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Tensor:
    need(values.device == x.device or not values.dim(), "values on the device")
    need(all(step or n < 2 for n, step in zip(x.shape, x.stride(), strict=True)), "no overlap")
    # Indexing a tensor of places applies all the rules of advanced indexing, and its checks.
    places = aten.index(torch.arange(x.numel(), device=x.device).view(x.shape), indices)
    return x.copy_(_put(x, places, values.to(x.device).expand(places.shape), accumulate))


@decomposes("scatter.value")
@real
def scatter_value(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    return x.scatter(dim, index, x.new_full(index.shape, value))


def _covered(x: Tensor, dim: int, index: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """The parts of a scatter's target and source that a smaller index reaches."""
    need(x.dim() == index.dim() == source.dim() and x.dtype == source.dtype, "tensors of one kind")
    need(index.dtype == torch.int64, "int64 indices")
    for each, length in enumerate(index.shape):
        source = source.narrow(each, 0, length)
        x = x if each == dim else x.narrow(each, 0, length)
    return x, source


@decomposes("scatter.src")
def scatter_by_a_smaller_index(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    result, dim = x.clone(memory_format=torch.contiguous_format), wrap_dim(dim, x.dim())
    if index.numel():
        target, index, source = torch.atleast_1d(result, index, source)
        part, source = _covered(target, dim, index, source)
        plain, index, source = (each.contiguous() for each in (part, index, source))
        if index.shape[dim] > part.shape[dim]:  # DirectML refuses an index that is longer, too.
            plain = torch.cat([plain, source], dim)
        with repairing("whole dimensions"):
            written = plain.scatter(dim, index, source)
        part.copy_(written.narrow(dim, 0, part.shape[dim]))
    return result


@decomposes("gather")
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """For tensors of no dimensions or no elements, and a dimension counted from the end."""
    need(dim < 0 or not (x.dim() and index.dim() and index.numel()), "an unusual call")
    dim = wrap_dim(dim, x.dim())
    if not index.numel():
        return x.new_empty(index.shape)
    return torch.atleast_1d(x).gather(dim, torch.atleast_1d(index)).view(index.shape)


def _combine_repeats(
    x: Tensor, dim: int, index: Tensor, source: Tensor, combine: Any, identity: int
) -> Tensor:
    """`scatter` with a reduction, on a device that keeps one of the values for a repeated index.

    Sorting brings the repeats together, and a scan in log(n) steps gathers each run in its last
    element. Unlike differences of a running sum, that loses no digits and spreads no NaN.
    """
    result, dim = widen(x).clone(memory_format=torch.contiguous_format), wrap_dim(dim, x.dim())
    if not index.numel():
        return result.to(x.dtype)
    target, index, source = torch.atleast_1d(result, index, widen(source))
    part, source = _covered(target, dim, index, source)
    count, spare, shape = index.shape[dim], part.shape[dim], index.shape
    for each, step in enumerate(index.stride()):
        index = index.narrow(each, 0, 1) if each != dim and not step else index
    if count > 1:
        index, order = index.contiguous().sort(dim=dim)
        source = source.contiguous().gather(dim, order.expand(shape).contiguous())
        for shift in (1 << power for power in range((count - 1).bit_length())):
            later, earlier = (index.narrow(dim, start, count - shift) for start in (shift, 0))
            gained = pick(later == earlier, source.narrow(dim, 0, count - shift), identity)
            rest = combine(source.narrow(dim, shift, count - shift), gained)
            source = torch.cat([source.narrow(dim, 0, shift), rest], dim)
        index = _last_of_each_run(index, dim, spare)
    blank = part.new_full(resized(part.shape, dim, spare + 1), identity)
    totals = blank.scatter(dim, index.expand(shape).contiguous(), source.contiguous())
    part.copy_(combine(part, totals.narrow(dim, 0, spare)))
    return result.to(x.dtype)


@decomposes("scatter_add")
@real
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _combine_repeats(x, dim, index, source, torch.add, 0)


@decomposes("scatter.reduce", "scatter.value_reduce")
@real
def scatter_with_reduce(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str) -> Tensor:
    need(reduce in ("add", "multiply"), "a known reduction")
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    way = (torch.add, 0) if reduce == "add" else (torch.mul, 1)
    return _combine_repeats(x, dim, index, source, *way)


def _last_of_each_run(index: Tensor, dim: int, spare: int) -> Tensor:
    """Sorted indices, with `spare` in the place of each one that the next one repeats."""
    following = torch.cat([index, torch.full_like(index.narrow(dim, 0, 1), spare)], dim)
    return pick(index == following.narrow(dim, 1, index.shape[dim]), spare, index)


def _scatter_greatest(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """The greatest value that goes to each place, or `x` where none goes.

    Devices write to one place in any order, so all but the winner go to a spare slot.
    """
    source, order = source.sort(dim=dim)
    index, order = index.gather(dim, order).sort(dim=dim, stable=True)
    source, spare = source.gather(dim, order), x.shape[dim]
    index = _last_of_each_run(index, dim, spare)
    padded = torch.cat([x, x.narrow(dim, 0, 1)], dim)
    return padded.scatter(dim, index, source).narrow(dim, 0, spare)


@decomposes("scatter_reduce.two")
@real
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    need(x.dtype == source.dtype != torch.bool and index.dtype == torch.int64, "matching types")
    need(reduce in ("sum", "prod", "mean", "amax", "amin"), "a known reduction")
    shape, dtype, dim = x.shape, x.dtype, wrap_dim(dim, x.dim())
    x, index, source = (torch.atleast_1d(widen(each)) for each in (x, index, source))
    if not index.numel():
        return x.to(dtype, copy=True).reshape(shape)
    need(index.dim() == source.dim(), "a source like the index")
    for each, length in enumerate(index.shape):
        source = source.narrow(each, 0, length)
    need_within(index, 0, x.shape[dim])
    if reduce in ("amax", "amin"):
        turn = reverse_order if reduce == "amin" else lambda values: values
        found = _scatter_greatest(turn(x), dim, index, turn(source))
        found = turn(torch.maximum(found, turn(x)) if include_self else found)
        return found.to(dtype).reshape(shape)
    hits = torch.zeros_like(x, dtype=torch.int64).scatter_add(dim, index, torch.ones_like(index))
    start = x if include_self else pick(hits > 0, int(reduce == "prod"), x)
    if reduce == "prod":
        found = aten.scatter.reduce(start, dim, index, source, reduce="multiply")
    else:
        found = start.scatter_add(dim, index, source)
    if reduce == "mean":
        count = (hits + int(include_self)).clamp(min=1).to(found.dtype)
        found = found.div(count, rounding_mode=None if x.is_floating_point() else "floor")
    return found.to(dtype).reshape(shape)


@decomposes("unfold_backward")
def unfold_backward(grad: Tensor, sizes: Sequence[int], dim: int, size: int, step: int) -> Tensor:
    if not sizes:
        return grad.sum().to(grad.dtype)
    dim = wrap_dim(dim, len(sizes))
    index = torch.arange(sizes[dim], device=grad.device).unfold(0, size, step).reshape(-1)
    windows = widen(grad).movedim(-1, dim + 1).flatten(dim, dim + 1)
    return spread(windows, dim, index, sizes[dim]).to(grad.dtype)


@decomposes("repeat_interleave.Tensor")
def repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    need(repeats.dim() == 1 and repeats.dtype in _INDEX_TYPES, "a vector of counts")
    need_all(repeats >= 0, "no negative count")
    ends = repeats.long().cumsum(0)
    total = int(ends[-1]) if ends.numel() else 0
    need(output_size in (None, total), "the right output size")
    steps = spread(torch.ones_like(ends), 0, ends, total + 1)
    return steps[:total].cumsum(0).to(repeats.dtype)


@decomposes("embedding_renorm")
@floating
def embedding_renorm(weight: Tensor, indices: Tensor, limit: float, order: float) -> Tensor:
    need(weight.dim() == 2 and not math.isnan(limit), "a matrix")
    index = _vector(indices.reshape(-1), 0, weight.shape[0])
    rows = weight.index_select(0, index)
    norms = torch.linalg.vector_norm(rows, order, 1, keepdim=True)
    rows = torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
    return weight.scatter(0, index.unsqueeze(1).expand_as(rows), rows)
