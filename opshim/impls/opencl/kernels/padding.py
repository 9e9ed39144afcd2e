"""Constant, reflection and replication padding."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from opshim.impls.opencl.kernels._checks import empty_as, expect, expect_alike
from opshim.impls.opencl.kernels._planes import Array, Taps, expect_images, pick, resample_backward
from opshim.impls.opencl.runtime.api import aten, kernel


def _sides(padding: Sequence[int]) -> list[tuple[int, int]]:
    """Torch lists the last dimension first."""
    return list(zip(padding[::2], padding[1::2], strict=True))[::-1]


@kernel(aten.constant_pad_nd.default)
def constant_pad(x: Tensor, padding: Sequence[int], value: float = 0) -> Tensor:
    expect(len(padding) % 2 == 0 and len(padding) <= 2 * x.dim(), "two widths for a dimension")
    sides = list(enumerate(_sides(padding), x.dim() - len(padding) // 2))
    shape = list(x.shape)
    for d, (before, after) in sides:
        kept = shape[d] + min(before, 0) + min(after, 0)
        expect(kept >= 0, "to crop no more than there is")
        shape[d] += before + after
    inside = out = empty_as(x, shape).fill_(value)
    for d, (before, after) in sides:
        kept = x.shape[d] + min(before, 0) + min(after, 0)
        x, inside = x.narrow(d, max(-before, 0), kept), inside.narrow(d, max(before, 0), kept)
    inside.copy_(x)
    return out


def _columns(reflect: bool, axes: int, x: Tensor, padding: Sequence[int]) -> list[Array]:
    expect_images(x, axes)
    expect(len(padding) == 2 * axes, "two widths for each dimension")
    columns = []
    for size, (before, after) in zip(x.shape[-axes:], _sides(padding), strict=True):
        expect(size + before + after > 0, "a result that is not empty")
        at = np.arange(-before, size + after)
        if reflect:
            expect(max(before, after) < size, "padding narrower than the input")
            at = size - 1 - abs(size - 1 - abs(at))
        columns.append(at.clip(0, size - 1))
    return columns


def _pad(reflect: bool, axes: int, x: Tensor, padding: Sequence[int]) -> Tensor:
    expect(x.dtype != torch.bool, "numbers")
    return pick(x, _columns(reflect, axes, x, padding))


def _pad_backward(
    reflect: bool, axes: int, grad: Tensor, x: Tensor, padding: Sequence[int]
) -> Tensor:
    expect_alike(x, grad)
    taps = [Taps.of(at[:, None]) for at in _columns(reflect, axes, x, padding)]
    return resample_backward(grad, taps, x.shape, x)


for _axes in (1, 2, 3):
    for _mode in ("reflection", "replication"):
        _name, _reflect = f"{_mode}_pad{_axes}d", _mode == "reflection"
        kernel(getattr(aten, _name).default)(partial(_pad, _reflect, _axes))
        kernel(getattr(aten, f"{_name}_backward").default)(partial(_pad_backward, _reflect, _axes))
