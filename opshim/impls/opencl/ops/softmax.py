"""Softmax, log-softmax and logsumexp. Each is one launch that reads its input once."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from opshim.impls.opencl.api import aten, empty, kernel
from opshim.impls.opencl.ops._checks import accumulator, expect, expect_floats
from opshim.impls.opencl.ops._fold import Pass, fold, sums
from opshim.impls.opencl.ops._operands import write
from opshim.impls.opencl.ops.reductions import Reduction

# fmax drops NaN, but the sum that follows brings it back.
_PEAK = Pass(
    (("C", "peak", "-INFINITY"),), "a.peak = fmax(a.peak, (C)x);", "a.peak = fmax(a.peak, b.peak);"
)


def _normalise(x: Tensor, dim: int, dtype: torch.dtype, result: str, *passes: Pass) -> Tensor:
    expect_floats(x)
    out = empty(x.shape, dtype)
    fold(
        x.shape,
        Reduction(x, dim, True).dims,
        *passes,
        inner={"x": x, "out": write(out)},
        outer={},
        apply=f"out = {result};",
        compute=accumulator(dtype),
    )
    return out


@kernel(aten._softmax.default)
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    dtype = torch.float32 if half_to_float else x.dtype
    total = sums("const C scale = 1 / total;", total="exp(x - peak)")
    return _normalise(x, dim, dtype, "exp(x - peak) * scale", _PEAK, total)


@kernel(aten._safe_softmax.default)
def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Attention's softmax: a row that is masked out entirely gives zeros instead of NaN."""
    x = x.to(dtype or x.dtype)
    peak = _PEAK._replace(then="const C shift = peak == -INFINITY ? 0 : peak;")
    total = sums("const C scale = total == 0 ? 0 : 1 / total;", total="exp(x - shift)")
    return _normalise(x, dim, x.dtype, "exp(x - shift) * scale", peak, total)


@kernel(aten._log_softmax.default)
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    dtype = torch.float32 if half_to_float else x.dtype
    total = sums("const C scale = log(total);", total="exp(x - peak)")
    return _normalise(x, dim, dtype, "x - peak - scale", _PEAK, total)


def _backward(
    term: str, result: str, grad: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype
) -> Tensor:
    expect_floats(grad, y)
    expect(grad.shape == y.shape, "a gradient of the output's shape")
    out = empty(y.shape, input_dtype)
    fold(
        y.shape,
        Reduction(y, dim, True).dims,
        sums(total=term),
        inner={"y": y, "grad": grad, "out": write(out)},
        outer={},
        apply=f"out = {result};",
        compute=accumulator(y.dtype),
    )
    return out


kernel(aten._softmax_backward_data.default)(partial(_backward, "grad * y", "y * (grad - total)"))
kernel(aten._log_softmax_backward_data.default)(partial(_backward, "grad", "grad - exp(y) * total"))


@kernel(aten.logsumexp.default)
def logsumexp(x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    passes = [
        _PEAK._replace(then="const C shift = isinf(peak) ? 0 : peak;"),
        sums(total="exp(x - shift)"),
    ]
    rows = Reduction(x, dim, keepdim)
    return rows.run(passes, "out = log(total) + shift;", {"out": x.dtype}, accumulator(x.dtype))[0]
