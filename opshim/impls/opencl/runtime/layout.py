"""Shapes and strides: broadcasting, the order of dimensions, and overlap."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opshim._torch.strides import byte_range, is_dense
from opshim.impls.opencl.runtime.memory import block_of, empty


def broadcast_shape(tensors: Sequence[Tensor]) -> list[int]:
    shape = [1] * max((t.dim() for t in tensors), default=0)
    for tensor in tensors:
        for d, size in enumerate(tensor.shape, len(shape) - tensor.dim()):
            if shape[d] == 1:
                shape[d] = size
            elif size not in (1, shape[d]):
                raise RuntimeError(
                    f"The size of tensor a ({shape[d]}) must match the size of tensor b ({size}) "
                    f"at non-singleton dimension {d}"
                )
    return shape


def broadcast_strides(tensor: Tensor, shape: Sequence[int]) -> list[int]:
    extra = len(shape) - tensor.dim()
    own = zip(tensor.shape, tensor.stride(), shape[extra:], strict=True)
    return [0] * extra + [stride if size == full else 0 for size, stride, full in own]


def result_strides(shape: Sequence[int], operands: Sequence[Sequence[int]]) -> list[int]:
    """Dense strides in the order that the CPU gives a result: its first operand's that says."""

    def compare(inner: int, outer: int) -> int:
        for strides in operands:
            if strides[inner] and strides[outer]:
                if strides[inner] != strides[outer]:
                    return strides[inner] - strides[outer]
                if shape[inner] > shape[outer]:
                    return 1
        return 0

    # Operands may leave two dimensions unordered, so this is no total order for `sorted`.
    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for other in reversed(range(start)):
            verdict = compare(order[other], order[moving])
            if verdict > 0:
                order[other], order[moving] = order[moving], order[other]
                moving = other
            elif verdict < 0:
                break
    result, step = [0] * len(shape), 1
    for d in order:
        result[d] = step
        step *= max(shape[d], 1)
    return result


def empty_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    strides: Sequence[int] = tensor.stride()
    if not is_dense(tensor):
        strides = result_strides(tensor.shape, [strides])
    return empty(tensor.shape, dtype or tensor.dtype, strides)


def may_overlap(a: Tensor, b: Tensor) -> bool:
    if not a.numel() or not b.numel() or block_of(a).memory != block_of(b).memory:
        return False
    (start_a, end_a), (start_b, end_b) = byte_range(a), byte_range(b)
    return start_a < end_b and start_b < end_a


def check_writable(tensor: Tensor) -> None:
    if any(n > 1 and not s for n, s in zip(tensor.shape, tensor.stride(), strict=True)):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a "
            "single memory location. Please clone() the tensor before performing the operation."
        )
