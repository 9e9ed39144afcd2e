"""Tensors in OpenCL memory: making them, and finding their buffers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opshim._base.errors import Declined
from opshim._torch.strides import dense_strides, span_of
from opshim.impls.opencl.runtime.context import current, state
from opshim.impls.opencl.runtime.pool import Block

MAX_RANK = 8
# Kernels index with `int`, which GPUs divide several times faster than `long`. The margin lets
# a loop step past its end without wrapping around.
MAX_ELEMENTS = 2**31 - 2**24


def check_size(elements: int) -> None:
    if elements >= MAX_ELEMENTS:
        raise Declined(f"the OpenCL kernels take fewer than {MAX_ELEMENTS:,} elements")


def empty(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Tensor:
    if shape and min(shape) < 0:
        raise Declined(f"the shape {list(shape)} has a negative dimension")
    if strides is None:
        strides = dense_strides(tuple(shape))
    elements = span_of(shape, strides)
    check_size(elements)
    runtime = current()
    storage = runtime.space.storage(runtime.allocate(elements * dtype.itemsize))
    return runtime.space.tensor(storage, dtype, 0, shape, strides)


def zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return empty(shape, dtype).zero_()


def block_of(tensor: Tensor) -> Block:
    space = current().space
    block = None if tensor.is_cpu else space.block_of(tensor)
    if block is None:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{space.device} and {tensor.device}!"
        )
    return block


def aligned(tensor: Tensor) -> bool:
    """Whether the tensor starts where four elements can be loaded at once."""
    return tensor.storage_offset() % 4 == 0


def to_device(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu:
        return tensor
    result = empty(tensor.shape, tensor.dtype)
    current().write(block_of(result), 0, tensor.resolve_conj().resolve_neg().contiguous())
    return result


def constant(values: Sequence[Any] | np.ndarray[Any, Any], dtype: torch.dtype) -> Tensor:
    """A table that kernels only read. A replayed call uses it again."""
    host = torch.tensor(values, dtype=dtype, device="cpu")
    result = empty(host.shape, dtype)
    block = block_of(result)
    current().write_constant(block, 0, host)
    if state.recording is not None:
        state.recording.constants[block.serial] = block
    return result
