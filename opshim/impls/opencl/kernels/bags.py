"""`embedding_bag`: sums, means or maxima of rows, without the rows in between."""

import torch
from torch import Tensor

from opshim.impls.opencl.codegen.loops import each
from opshim.impls.opencl.codegen.operands import coordinate, source, write
from opshim.impls.opencl.kernels._checks import accumulator, expect, expect_floats, expect_indices
from opshim.impls.opencl.kernels._gather import Lines, scatter
from opshim.impls.opencl.kernels.counting import positions, searchsorted
from opshim.impls.opencl.kernels.gathering import embedding, embedding_backward
from opshim.impls.opencl.runtime.api import aten, empty, kernel, limits, zeros
from opshim.impls.opencl.runtime.programs import fill_in

SUM, MEAN, MAX = range(3)

_BAG = fill_in("kernels/bag.cl", max=MAX, mean=MEAN)


def _longest(starts: Tensor, count: int) -> int:
    """No bag has more words than this. Only when that may be too many is the device asked."""
    if count <= limits().longest_loop:
        return max(count, 1)
    ends = torch.cat([starts[1:], empty((1,), starts.dtype).fill_(count)])
    return min(max(int((ends - starts).max()), 1), count)


@kernel(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    table: Tensor,
    words: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    ends_listed: bool = False,
    padding: int = -1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    expect_floats(table, weights)
    expect_indices(words)
    expect_indices(offsets)
    expect(words.dim() == offsets.dim() == 1, "vectors of indices and offsets")
    expect(table.dim() == 2 and table.shape[1], "a matrix of weights")
    expect(weights is None or (mode == SUM and weights.shape == words.shape), "weights for a sum")
    bags = offsets.numel() - ends_listed
    expect(bags > 0, "at least one bag")
    # What the CPU does with indices past the last offset depends on the path that it takes.
    expect(
        not ends_listed or int(offsets[-1]) == words.numel(), "offsets that end with the indices"
    )
    shape, dtype = (bags, table.shape[1]), torch.promote_types(words.dtype, offsets.dtype)
    longest, compute = _longest(offsets[:bags], words.numel()), accumulator(table.dtype)
    most = min(longest, limits().longest_loop)
    out, sizes, chosen = empty((0,), compute), empty((0,), dtype), empty((0,), dtype)
    for done in range(0, longest, most):
        carried = {"totals": out, "sizes": sizes, "choices": chosen}
        earlier = {name: source(x, (shape[1], 1)) for name, x in carried.items()}
        finishes = done + most >= longest
        out = empty(shape, table.dtype if finishes else compute)
        sizes, chosen = empty(shape, dtype), empty(shape, dtype)
        each(
            shape,
            _BAG,
            compute=compute,
            checks="embedding_bag (an index or an offset)",
            vectorize=False,
            steps=min(words.numel() // bags, most),
            out=write(out),
            size=write(sizes),
            chosen=write(chosen),
            table=source(table, [table.stride(1)]),
            words=source(words.contiguous()),
            offsets=source(offsets.contiguous()),
            weights=source(empty((0,), table.dtype) if weights is None else weights.contiguous()),
            bag=coordinate(0, 2),
            stride=table.stride(0),
            vocabulary=table.shape[0],
            count=words.numel(),
            weighted=weights is not None,
            bags=bags,
            padding=padding,
            mode=mode,
            done=done,
            most=most,
            finishes=finishes,
            more=earlier,
        )
    owners = searchsorted(offsets[1:bags], positions(words.numel()), right=True).to(dtype)
    return out, owners, sizes[:, 0].clone(), chosen if mode == MAX else zeros((bags,), dtype)


@kernel(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    grad: Tensor,
    words: Tensor,
    offsets: Tensor,
    owners: Tensor,
    sizes: Tensor,
    chosen: Tensor,
    vocabulary: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Tensor:
    # The CPU's scaling by frequency looks its counts up in a way of its own.
    expect(not sparse and not by_frequency, "a dense gradient that is not scaled by frequency")
    expect(owners.shape == words.shape, "the bag of each index")
    sizes = sizes[: grad.shape[0], None]
    if mode == MAX:
        out = zeros((vocabulary, grad.shape[1]), grad.dtype)
        keys = chosen.masked_fill(sizes == 0, -1)
        scatter("embedding_bag", Lines.along(out, 0), 0, keys, grad, "sum", skip=-1)
        return out
    rows = embedding(grad / sizes.clamp_min(1) if mode == MEAN else grad, owners)
    rows = rows if weights is None else rows * weights[:, None]
    return embedding_backward(rows, words, vocabulary, padding, False)


@kernel(aten._embedding_bag_per_sample_weights_backward.default)
def sample_weights_backward(
    grad: Tensor,
    table: Tensor,
    words: Tensor,
    offsets: Tensor,
    owners: Tensor,
    mode: int,
    padding: int = -1,
) -> Tensor:
    expect(owners.shape == words.shape, "the bag of each index")
    products = (embedding(grad, owners) * embedding(table, words)).sum(1)
    return products.masked_fill(words == padding, 0)
