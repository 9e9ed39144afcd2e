"""Argument handling that the reduction, indexing and resampling families share.

A call that torch would reject is declined, so that the CPU route raises torch's own error.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from opshim._torch.strides import dense_strides, is_dense
from opshim.impls.opencl.runtime.api import Declined, empty
from opshim.impls.opencl.runtime.layout import check_writable, may_overlap


def expect(condition: object, what: str) -> None:
    if not condition:
        raise Declined(f"the OpenCL kernel expects {what}")


def expect_floats(x: Tensor, *others: Tensor | None) -> None:
    expect(x.is_floating_point(), "floating-point input")
    expect_alike(x, *others)


def expect_alike(x: Tensor, *others: Tensor | None) -> None:
    given = [other for other in others if other is not None]
    expect(all(other.dtype == x.dtype for other in given), "tensors of one dtype")
    expect(not any(t.is_cpu for t in (x, *given)), "tensors on one device")


def expect_indices(index: Tensor) -> None:
    expect(index.dtype in (torch.int64, torch.int32), "int64 or int32 indices")
    expect_alike(index)


def apart(out: Tensor, x: Tensor) -> Tensor:
    """`x`, safe to read while `out` is written. Torch refuses the overlaps that it can prove."""
    check_writable(out)
    if not may_overlap(out, x):
        return x
    expect(not (is_dense(out) and is_dense(x)), "an input that does not overlap the output")
    return x.clone()


def at_least_1d(x: Tensor) -> Tensor:
    return x if x.dim() else x.unsqueeze(0)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    if not dtype.is_floating_point:
        return torch.int64
    return dtype if dtype == torch.float64 else torch.float32


def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` as `dtype`, without a copy where widening on load gives the same values."""
    widens = torch.promote_types(x.dtype, dtype) == dtype
    return x if widens and x.is_floating_point() == dtype.is_floating_point else x.to(dtype)


def empty_as(x: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """A new tensor that is channels-last if `x` is."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim())
    if layout is None or x.is_contiguous() or not x.is_contiguous(memory_format=layout):
        return empty(shape, dtype or x.dtype)
    return empty(shape, dtype or x.dtype, dense_strides(tuple(shape), layout))
