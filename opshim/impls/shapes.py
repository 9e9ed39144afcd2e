"""The rules for dimensions, sizes and reductions that decompositions and OpenCL kernels share."""

from collections.abc import Sequence

from torch import Tensor

from opshim._base.errors import Declined


def wrap_dim(dim: int, rank: int) -> int:
    """A dimension counted from the front. As in torch, a 0-d tensor has the dimensions 0 and -1."""
    rank = max(rank, 1)
    if not -rank <= dim < rank:
        raise Declined("the dimension is out of range")
    return dim % rank


def per_dim(values: int | Sequence[int], count: int) -> list[int]:
    """A size argument with one entry for each of `count` dimensions."""
    listed = [values] if isinstance(values, int) else list(values)
    if len(listed) not in (1, count):
        raise Declined(f"the op takes one size or {count}")
    return listed * (count // len(listed))


def resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    return [size if d == dim else n for d, n in enumerate(shape)]


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """A vector shaped to broadcast along `dim` of a tensor of this rank."""
    return vector.reshape(resized([1] * rank, dim, vector.numel()))


def merged_dims(target: Tensor, source: Tensor) -> tuple[tuple[int, ...], ...]:
    """The sizes and both tensors' strides, in as few dimensions as can walk the target in order."""
    order = sorted(range(target.dim()), key=target.stride, reverse=True)
    dims: list[tuple[int, int, int]] = []
    for size, into, outof in ((target.shape[d], target.stride(d), source.stride(d)) for d in order):
        if dims and dims[-1][1:] == (into * size, outof * size):
            dims[-1] = dims[-1][0] * size, into, outof
        elif size != 1:
            dims.append((size, into, outof))
    return tuple(zip(*dims or [(1, 1, 1)], strict=True))


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, full) for size, full in pairs)


def reduce_loss(loss: Tensor, reduction: int) -> Tensor:
    """Applies a loss's `reduction` argument: none, mean or sum."""
    return loss if reduction == 0 else loss.mean() if reduction == 1 else loss.sum()
