"""The tolerance policy of verify and the probe. `closeness` has that of conformance runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opshim.backends.faults import dtype_name

# Relative error allowed in one operation. GPU drivers promise far less than correct rounding for
# exp, pow and the like. The float64 bound is well below what float32 arithmetic can reach.
_RELATIVE = {torch.float64: 1e-10, torch.float32: 4e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Sums of half-precision numbers are accumulated in float32, so their error grows as float32's.
_ACCUMULATOR_EPS = {torch.float64: 2.0**-52}
_FLOAT32_EPS = 2.0**-23


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def coarsest(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    """The real floating dtype with the fewest digits among `dtypes`, else float64."""
    real = [dtype.to_real() for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    return max(real, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)


def reduction_length(inputs: Sequence[Tensor], result: Tensor) -> int:
    """An upper estimate of how many terms went into one element of `result`."""
    length = 1
    for tensor in inputs:
        # A product, convolution or norm keeps at least one axis; a reduction keeps the result's.
        sizes = [size for size in tensor.shape if size > 1]
        kept = min(sizes) if len(sizes) > 1 else 1
        length = max(length, tensor.numel() // max(min(kept, result.numel()), 1))
    return length


@dataclass(frozen=True)
class Tolerance:
    """The error allowed in a result computed in `precision` from `length` terms."""

    precision: torch.dtype
    length: int = 1
    #: Functions such as tanh and log are accurate to an absolute bound near their zeros.
    absolute: bool = False

    @property
    def relative(self) -> float:
        one_step = _RELATIVE.get(self.precision, torch.finfo(self.precision).eps)
        growth = _ACCUMULATOR_EPS.get(self.precision, _FLOAT32_EPS) * math.sqrt(self.length)
        return one_step + 2 * growth

    def allowance(self, expected: Tensor) -> Tensor:
        size = expected.abs().nan_to_num(0, 0, 0)
        # Scaled to the data, so that a gradient of 1e-8 is still told apart from zero, and
        # capped, so that a mask's -1e38 does not excuse every other element.
        typical = min(1.0, size.clamp(max=1e100).square().mean().sqrt().item())
        limits = torch.finfo(self.precision)
        # Many GPUs flush subnormal numbers to zero.
        floor = 4 * limits.eps if self.absolute else limits.tiny
        return self.relative * (size + typical) + floor


def widened(tensor: Tensor) -> Tensor:
    if not is_inexact(tensor):
        return tensor
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def form_difference(actual: Tensor, expected: Tensor) -> str | None:
    if actual.shape != expected.shape:
        return f"shape {list(actual.shape)} where the CPU gives {list(expected.shape)}"
    if actual.dtype != expected.dtype:
        return f"dtype {dtype_name(actual.dtype)} where the CPU gives {dtype_name(expected.dtype)}"
    return None


def outliers(
    actual: Tensor, expected: Tensor, tolerance: Tolerance, slack: Tensor | None
) -> Tensor:
    """Which elements are too far from `expected`, given `slack` more for each of them."""
    if not is_inexact(expected):
        return actual != expected
    actual, expected = widened(actual), widened(expected)
    allowed = tolerance.allowance(expected)
    if slack is not None:
        allowed = allowed + slack
    close = ((actual - expected).abs() <= allowed) & expected.isfinite()
    return ~(close | (actual == expected) | (actual.isnan() & expected.isnan()))


def is_slight(actual: Tensor, expected: Tensor) -> bool:
    """Whether every element has its first two digits right, at the scale of the whole result."""
    if not is_inexact(expected):
        return False
    size = widened(expected).abs().nan_to_num(0, 0, 0)
    slack = (size + size.median()) / 100
    return not outliers(actual, expected, Tolerance(torch.float64), slack).any()


def describe_outliers(
    actual: Tensor, expected: Tensor, bad: Tensor, reference: str = "the CPU's"
) -> str:
    """The size of the error, without any of the values themselves."""
    count = f"{int(bad.sum())} of {bad.numel()} values differ from {reference}"
    if not is_inexact(expected):
        return count
    actual, expected = widened(actual)[bad], widened(expected)[bad]
    error = (actual - expected).abs()
    if not error.isfinite().all():
        return f"{count}, some of them as NaN or infinity"
    relative = (error / torch.maximum(actual.abs(), expected.abs())).max().item()
    return f"{count}; the largest error is {error.max().item():.2g} (relative: {relative:.2g})"
