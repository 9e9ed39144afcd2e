"""Gather, index_select and embedding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opshim.impls.opencl.kernels._checks import (
    at_least_1d,
    expect,
    expect_alike,
    expect_floats,
    expect_indices,
)
from opshim.impls.opencl.kernels._gather import Lines, filled, gather, scatter
from opshim.impls.opencl.runtime.api import aten, empty, kernel, zeros
from opshim.impls.shapes import along, resized, wrap_dim


def expect_within(inner: Sequence[int], outer: Sequence[int], but: int | None = None) -> None:
    expect(len(inner) == len(outer), "an index of the input's rank")
    fits = all(n <= outer[d] for d, n in enumerate(inner) if d != but)
    expect(fits, "an index that is no larger than the input")


@kernel(aten.gather.default)
def gather_along(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    expect_alike(x)
    dim = wrap_dim(dim, x.dim())
    out = empty(index.shape, x.dtype)
    if index.numel():
        expect_indices(index)
        x, index = at_least_1d(x), at_least_1d(index)
        expect_within(index.shape, x.shape, but=dim)
        gather("gather", at_least_1d(out), Lines.along(x, dim), index)
    return out


@kernel(aten.index_select.default)
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    expect_alike(x)
    expect_indices(index)
    expect(index.dim() <= 1 and (x.dim() or index.numel() == 1), "a vector of indices")
    dim = wrap_dim(dim, x.dim())
    out = empty(resized(x.shape, dim, index.numel()), x.dtype)
    x = at_least_1d(x)
    expect(x.shape[dim] or not index.numel(), "something to select from")
    gather("index_select", at_least_1d(out), Lines.along(x, dim), along(index, dim, x.dim()))
    return out


@kernel(aten.embedding.default)
def embedding(weight: Tensor, index: Tensor, *for_backward: object) -> Tensor:
    expect_alike(weight)
    expect_indices(index)
    expect(weight.dim() == 2, "a matrix of weights")
    out = empty((*index.shape, weight.shape[1]), weight.dtype)
    rows = Lines(weight, [weight.stride(1)], weight.stride(0), weight.shape[0])
    return gather("embedding", out, rows, index.unsqueeze(-1))


@kernel(aten.embedding_dense_backward.default)
def embedding_backward(
    grad: Tensor, index: Tensor, words: int, padding: int, by_frequency: bool
) -> Tensor:
    expect_floats(grad)
    expect_indices(index)
    expect(grad.dim() and grad.numel() == index.numel() * grad.shape[-1], "a row for each index")
    out = zeros((words, grad.shape[-1]), grad.dtype)
    keys = index.reshape(index.numel(), 1)
    rows = grad.reshape(index.numel(), grad.shape[-1])
    scatter(
        "embedding", Lines.along(out, 0), 0, keys, rows, "sum", padding if padding >= 0 else None
    )
    if by_frequency:
        counts = zeros((words, 1), torch.int64)
        scatter("embedding", Lines.along(counts, 0), 0, keys, filled(counts, 1, keys.shape), "sum")
        out.div_(counts.clamp_min(1))
    return out
