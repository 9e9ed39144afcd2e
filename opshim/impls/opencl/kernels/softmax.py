"""Softmax, log-softmax and logsumexp. Each is one launch."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from opshim.impls.opencl.codegen.folds import Pass, fold, is_streamed, sums
from opshim.impls.opencl.codegen.operands import write
from opshim.impls.opencl.kernels._checks import accumulator, expect, expect_floats
from opshim.impls.opencl.kernels.reductions import Reduction
from opshim.impls.opencl.runtime.api import aten, empty, kernel
from opshim.impls.opencl.runtime.registry import family

# fmax drops NaN, but the sum that follows brings it back.
_PEAK = Pass(
    (("C", "peak", "-INFINITY"),), "a.peak = fmax(a.peak, (C)x);", "a.peak = fmax(a.peak, b.peak);"
)
# Both in one sweep, which rescales the sum at each new peak. A finite start keeps -inf out of it.
_PEAK_AND_TOTAL = Pass(
    (("C", "peak", "-FLT_MAX"), ("C", "sum", "0")),
    """const C ratio = exp(-fabs(x - a.peak));
    a.sum = x > a.peak ? a.sum * ratio + 1 : a.sum + ratio;
    a.peak = fmax(a.peak, (C)x);""",
    """const C top = fmax(a.peak, b.peak);
    a.sum = a.sum * exp(a.peak - top) + b.sum * exp(b.peak - top);
    a.peak = top;""",
    "const C total = isinf(peak) ? NAN : sum;",
)


def _passes(x: Tensor, dim: int, then: str) -> list[Pass]:
    """Find `peak` and `total`. A row too long for registers is worth reading once less."""
    if x.dtype != torch.float64 and is_streamed(Reduction(x, dim, True).count):
        return [_PEAK_AND_TOTAL._replace(then=_PEAK_AND_TOTAL.then + then)]
    return [_PEAK, sums(then, total="exp(x - peak)")]


def _normalise(
    x: Tensor, dim: int, dtype: torch.dtype, result: str, *passes: Pass, **others: Tensor
) -> Tensor:
    expect_floats(x, *others.values())
    out = empty(x.shape, dtype)
    fold(
        x.shape,
        Reduction(x, dim, True).dims,
        *passes,
        inner={"x": x, **others, "out": write(out)},
        outer={},
        apply=f"out = {result};",
        compute=accumulator(x.dtype),
    )
    return out


def _softmax(scale: str, result: str, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    dtype = torch.float32 if half_to_float else x.dtype
    return _normalise(x, dim, dtype, result, *_passes(x, dim, f"const C scale = {scale};"))


kernel(aten._softmax.default)(partial(_softmax, "1 / total", "exp(x - peak) * scale"))
kernel(aten._log_softmax.default)(partial(_softmax, "log(total)", "x - peak - scale"))


@kernel(*family("_safe_softmax"))  # torch 2.4 has none
def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Attention's softmax: a row that is masked out entirely gives zeros instead of NaN."""
    x = x.to(dtype or x.dtype)
    peak = _PEAK._replace(then="const C shift = peak == -INFINITY ? 0 : peak;")
    total = sums("const C scale = total == 0 ? 0 : 1 / total;", total="exp(x - shift)")
    return _normalise(x, dim, x.dtype, "exp(x - shift) * scale", peak, total)


def _backward(
    term: str, result: str, grad: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype
) -> Tensor:
    """In `term` and `result`, `x` is the forward pass's output."""
    expect(grad.shape == y.shape, "a gradient of the output's shape")
    return _normalise(y, dim, input_dtype, result, sums(total=term), grad=grad)


kernel(aten._softmax_backward_data.default)(partial(_backward, "grad * x", "x * (grad - total)"))
kernel(aten._log_softmax_backward_data.default)(partial(_backward, "grad", "grad - exp(x) * total"))


@kernel(aten.logsumexp.default)
def logsumexp(x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    passes = [
        _PEAK._replace(then="const C shift = isinf(peak) ? 0 : peak;"),
        sums(total="exp(x - shift)"),
    ]
    rows = Reduction(x, dim, keepdim)
    return rows.run(passes, "out = log(total) + shift;", {"out": x.dtype}, accumulator(x.dtype))[0]
