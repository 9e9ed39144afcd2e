"""Indexing with tensors, `take` and `put`. The indices are first made into checked offsets."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opshim._base.errors import raise_if_signalled
from opshim._torch.strides import span
from opshim.impls.opencl.codegen.loops import each
from opshim.impls.opencl.codegen.operands import Argument, write
from opshim.impls.opencl.kernels._checks import expect, expect_alike, expect_indices
from opshim.impls.opencl.kernels._gather import Lines, gather, scatter
from opshim.impls.opencl.kernels.masks import nonzero
from opshim.impls.opencl.runtime.api import Declined, aten, empty, kernel, to_device
from opshim.impls.shapes import broadcasts

Indices = Sequence[Tensor | None]

_MASKS = (torch.bool, torch.uint8)
# A bad index becomes the offset -1, which gather and scatter then pass over.
_WRAP = """#define WRAP(index, size) \\
    const long at = index < 0 && index >= -size ? index + size : index; \\
    if (!CHECK_INDEX(at, size)) { out = -1; break; }"""


def _by_dimension(x: Tensor, indices: Indices) -> dict[int, Tensor]:
    """The integer index for each dimension that has one. A mask gives one for each of its own."""
    found, d = {}, 0
    for index in indices:
        if index is None:
            columns: Sequence[Tensor] = ()
        elif index.dtype in _MASKS:
            fits = index.dim() and index.shape == x.shape[d : d + index.dim()]
            expect(fits, "a mask of the shape of what it indexes")
            columns = (index.nonzero() if index.is_cpu else nonzero(index)).unbind(1)
        else:
            columns = (index,)
        for offset, column in enumerate(columns):
            found[d + offset] = to_device(column)
            expect_indices(found[d + offset])
        d += len(columns) or 1
    expect(found and d <= x.dim(), "at least one index, and no more than there are dimensions")
    return found


class _Selection:
    """What `x[indices]` addresses. The dimensions of the broadcast indices count as one, `dim`."""

    def __init__(self, name: str, x: Tensor, indices: Indices) -> None:
        expect_alike(x)
        given = _by_dimension(x, indices)
        try:
            picked = torch.broadcast_tensors(*given.values())[0].shape
        except RuntimeError as error:
            raise_if_signalled(error)
            raise Declined("the OpenCL kernel expects indices that broadcast together") from None
        count = math.prod(picked)
        expect(not count or all(x.shape[d] for d in given), "something to index")
        self.dim = min(given) if max(given) - min(given) < len(given) else 0
        others = [d for d in range(x.dim()) if d not in given]

        def around(middle: Sequence[int], values: Sequence[int]) -> list[int]:
            rest = [values[d] for d in others]
            return [*rest[: self.dim], *middle, *rest[self.dim :]]

        self.shape, self.flat = around(picked, x.shape), around([count], x.shape)
        self.lines = Lines(x, around([0], x.stride()), 1, span(x))
        offsets = empty(picked, torch.int64)
        self.keys = offsets.view(around([count], [1] * x.dim()))
        body, arguments = "", dict[str, Argument]()
        for k, (d, index) in enumerate(given.items()):
            body += f"{{ WRAP(index{k}, size{k}) out += at * stride{k}; }}\n"
            arguments |= {f"index{k}": index, f"size{k}": x.shape[d], f"stride{k}": x.stride(d)}
        if all(self.shape):
            each(picked, body, checks=name, helpers=_WRAP, out=write(offsets), more=arguments)


@kernel(aten.index.Tensor)
def index(x: Tensor, indices: Indices) -> Tensor:
    selection = _Selection("index", x, indices)
    out = empty(selection.shape, x.dtype)
    gather("index", out.view(selection.flat), selection.lines, selection.keys)
    return out


@kernel(aten._index_put_impl_.default)
def index_put_(
    x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    values = to_device(values) if values.numel() == 1 else values
    expect_alike(x, values)
    mask = indices[0] if len(indices) == 1 else None
    if mask is not None and mask.dtype == torch.bool and not accumulate and not values.dim():
        # The commonest use needs no count of the mask, and so does not wait for the device.
        expect(mask.dim() and mask.shape == x.shape[: mask.dim()], "a mask of the input's shape")
        trailing = [1] * (x.dim() - mask.dim())
        return x.masked_fill_(to_device(mask).view(*mask.shape, *trailing), values)
    selection = _Selection("index_put", x, indices)
    expect(broadcasts(values.shape, selection.shape), "values that broadcast to the indexed shape")
    values = values.expand(selection.shape).reshape(selection.flat)
    combine = "sum" if accumulate else "set"
    scatter("index_put", selection.lines, selection.dim, selection.keys, values, combine)
    return x


def _expect_positions(x: Tensor, positions: Tensor) -> None:
    expect_alike(x)
    expect_alike(positions)
    expect(positions.dtype == torch.int64, "int64 indices")


@kernel(aten.take.default)
def take(x: Tensor, positions: Tensor) -> Tensor:
    _expect_positions(x, positions)
    return index(x.reshape(-1), [positions])


@kernel(aten.put_.default)
def put_(x: Tensor, positions: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    _expect_positions(x, positions)
    expect(positions.numel() == values.numel(), "a value for each index")
    dense = x.contiguous()
    index_put_(dense.view(-1), [positions.reshape(-1)], values.reshape(-1), accumulate)
    return x if dense is x else x.copy_(dense)
