"""Arithmetic, comparisons and mathematical functions: a formula for floats, integers and bools."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opshim.impls.opencl.codegen.elementwise import elementwise
from opshim.impls.opencl.kernels._checks import expect
from opshim.impls.opencl.kernels.formulas import FORMULAS, Formula, define, fit, unless
from opshim.impls.opencl.runtime.api import Declined, aten, empty, kernel
from opshim.impls.opencl.runtime.layout import broadcast_shape

_DIVISION = "ZeroDivisionError"
_WITH_MODE = ".*mode.*"
_analytic = partial(define, result="float")


def _everywhere(names: str, expression: Any, **options: Any) -> None:
    define(names, expression, expression, expression, **options)


def _numeric(names: str, expression: Any, **options: Any) -> None:
    define(names, expression, expression, **options)


def _no_booleans(expression: str, *operands: Any) -> str:
    if any(v is True or v is False or getattr(v, "dtype", 0) is torch.bool for v in operands):
        raise Declined("subtraction does not take bools")
    return expression


def _add(a: Any, b: Any, alpha: Any) -> str:
    return unless(isinstance(alpha, bool), "a + c * b", "an alpha that is no bool")


define("add", _add, _add, "a || (c && b)", blind=True)
_numeric("sub", partial(_no_booleans, "a - c * b"), blind=True)
_numeric("rsub", partial(_no_booleans, "b - c * a"), blind=True)
_everywhere("mul", "a * b")
_analytic("div", "a / b", only=f"(?!{_WITH_MODE}).*")
define("floor_divide", "floor_quotient(a, b)", "CHECK(b) * floor_quotient(a, b)", error=_DIVISION)
define("remainder", "floor_remainder(a, b)", "CHECK(b) * floor_remainder(a, b)", error=_DIVISION)
define("fmod", "fmod(a, b)", "CHECK(b) * trunc_remainder(a, b)", error=_DIVISION)
_numeric("addcmul", "a + d * b * c")
define("addcdiv", "a + d * b / c")
define("lerp", "interpolate(a, b, c)")
_numeric("neg", "-a")
define("abs", "fabs(a)", "abs(a)")
_everywhere("sign sgn", "signum(a)")
define("signbit", "signbit(a)", "a < 0", "0", result="bool")
for _name in ("ceil", "floor", "trunc"):
    define(_name, f"{_name}(a)", "a")
define("round", "rint(a)", "a", only="|out")
define("frac", "a - trunc(a)")
define("gcd", None, "common_divisor(a, b)")
define("lcm", None, "abs((C)(trunc_quotient(a, common_divisor(a, b)) * b))")
define("nextafter", lambda a, b: unless(a.element_size() < 4, "nextafter(a, b)", "full precision"))
define("hypot", "hypot(a, b)")
_everywhere("heaviside", "a == 0 ? b : a > 0")


def _round_to(a: Tensor, decimals: int) -> str:
    scale = f"LIT({10.0 ** abs(decimals):.1f})"
    return f"rint(a * {scale}) / {scale}" if decimals >= 0 else f"rint(a / {scale}) * {scale}"


define("round", _round_to, only="decimals.*")


@kernel(aten.div.Tensor_mode, aten.div.out_mode)
def divide_and_round(a: Any, b: Any, *, rounding_mode: str | None, out: Any = None) -> Tensor:
    expect(rounding_mode in _ROUNDING, "a known rounding mode")
    if out is not None:
        fit(out, [v for v in (a, b) if isinstance(v, Tensor)])
    return _ROUNDING[rounding_mode].apply({"a": a, "b": b}, "ab", out)


_ROUNDING = {
    None: FORMULAS["div"],
    "floor": FORMULAS["floor_divide"],
    "trunc": Formula("trunc(a / b)", "CHECK(b) * trunc_quotient(a, b)", error=_DIVISION),
}

# The CPU has these shortcuts too, and they differ from pow() at infinities and negative zero.
_POWERS = {
    2: "a * a",
    3: "a * a * a",
    0.5: "sqrt(a)",
    -0.5: "1 / sqrt(a)",
    -1: "1 / a",
    -2: "1 / (a * a)",
    1: "a",
}


def _float_power(base: Any, exponent: Any) -> str:
    return "pow(a, b)" if isinstance(exponent, Tensor) else _POWERS.get(exponent, "pow(a, b)")


def _integer_power(base: Any, exponent: Any) -> str:
    if not isinstance(exponent, Tensor) and exponent < 0:
        raise RuntimeError("Integers to negative integer powers are not allowed.")
    return "integer_power(a, b)"


define("pow", _float_power, _integer_power)

for _name in (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "erf", "erfc", "erfinv"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "digamma", "sigmoid"),
):
    _analytic(_name, f"{_name}(a)")
_analytic("lgamma", "isinf(a) ? fabs(a) : lgamma(a)")  # Mesa's is wrong at -inf
_analytic("rsqrt", "1 / sqrt(a)")
_analytic("reciprocal", "1 / a")
_analytic("atan2", "atan2(a, b)")
_analytic("copysign", "copysign(a, b)")
_analytic("sinc", "a == 0 ? 1 : sin(PI * a) / (PI * a)")
_analytic("angle", "isnan(a) ? a : a < 0 ? PI : 0")
_analytic("xlogy", "isnan(b) ? b : a == 0 ? 0 : a * log(b)")
_analytic("special_xlog1py", "isnan(b) ? b : a == 0 ? 0 : a * log1p(b)")
_analytic("special_entr", "isnan(a) ? a : a > 0 ? -a * log(a) : a == 0 ? 0 : -INFINITY")
define("logaddexp", "isinf(a) && a == b ? a : maximum(a, b) + log1p(exp(-fabs(a - b)))")
define(
    "logaddexp2",
    "isinf(a) && a == b ? a : maximum(a, b) + log1p(exp2(-fabs(a - b))) * LIT(1.4426950408889634)",
)


def _logit(a: Tensor, eps: float | None) -> str:
    x = "a" if eps is None or eps < 0 else "(a < b ? b : a > 1 - b ? 1 - b : a)"
    return f"log({x} / (1 - {x}))"


def _logit_backward(grad: Tensor, x: Tensor, eps: float | None) -> str:
    outside = "b < 0 || b > 1 ? NAN" if eps is None or eps < 0 else "b < c || b > 1 - c ? 0"
    return f"{outside} : a / (b * (1 - b))"


_analytic("logit", _logit)
define("logit_backward", _logit_backward)


for _name, _operator in dict(eq="==", ne="!=", lt="<", le="<=", gt=">", ge=">=").items():
    _everywhere(_name, f"a {_operator} b", result="bool")
_everywhere("logical_and", "a != 0 && b != 0", result="bool")
_everywhere("logical_or", "a != 0 || b != 0", result="bool")
_everywhere("logical_xor", "(a != 0) != (b != 0)", result="bool")
_everywhere("logical_not", "a == 0", result="bool")
_everywhere("isnan", "IS_NAN(a)", result="bool")
define("isinf", "isinf(a)", "0", "0", result="bool")
define("isposinf", "a == INFINITY", "0", "0", result="bool")
define("isneginf", "a == -INFINITY", "0", "0", result="bool")

define("bitwise_and", None, "a & b", "a & b")
define("bitwise_or", None, "a | b", "a | b")
define("bitwise_xor", None, "a ^ b", "a ^ b")
define("bitwise_not", None, "~a", "!a")
_TOO_FAR = "b < 0 || b >= 8 * ACC_SIZE"
define("bitwise_left_shift __lshift__", None, f"{_TOO_FAR} ? 0 : a << b")
define("bitwise_right_shift __rshift__", None, f"{_TOO_FAR} ? -(a < 0) : a >> b")

_everywhere("maximum", "maximum(a, b)")
_everywhere("minimum", "minimum(a, b)")
_everywhere("clamp_min", "maximum(a, b)", promoted="ab")
_everywhere("clamp_max", "minimum(a, b)", promoted="ab")
define("fmax", "fmax(a, b)", "max(a, b)", "max(a, b)")
define("fmin", "fmin(a, b)", "min(a, b)", "min(a, b)")


def _clamp(a: Tensor, low: Any, high: Any) -> str:
    expect(low is not None or high is not None, "a bound")
    raised = "a" if low is None else "maximum(a, b)"
    return raised if high is None else f"minimum({raised}, c)"


_numeric("clamp", _clamp, promoted="abc", blind=True)


def _where(condition: Tensor, a: Tensor, b: Tensor) -> str:
    expect(condition.dtype in (torch.bool, torch.uint8), "a condition of bools")
    return "a != 0 ? b : c"


_everywhere("where", _where, promoted="bc", only="self.*")


def _masked_fill(in_place: bool, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    if mask.dtype is not torch.bool or (isinstance(value, Tensor) and value.dim()):
        raise Declined("masked_fill takes a bool mask and one value")
    if not isinstance(value, Tensor):
        value = torch.full((), value, dtype=x.dtype, device="cpu")  # refuses what overflows
    out = x if in_place else empty(broadcast_shape([x, mask]), x.dtype)
    inputs = {"a": mask, "b": value, "c": x}
    return elementwise("a != 0 ? b : c", inputs, compute=x.dtype, out=out)


kernel(aten.masked_fill.Scalar, aten.masked_fill.Tensor)(partial(_masked_fill, False))
kernel(aten.masked_fill_.Scalar, aten.masked_fill_.Tensor)(partial(_masked_fill, True))


@kernel(aten.nan_to_num.default)
def nan_to_num(x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    if not x.is_floating_point():
        return x.clone()
    largest = torch.finfo(x.dtype).max
    inputs = {
        "a": x,
        "b": 0.0 if nan is None else nan,
        "c": largest if posinf is None else posinf,
        "d": -largest if neginf is None else neginf,
    }
    return elementwise("isnan(a) ? b : a == INFINITY ? c : a == -INFINITY ? d : a", inputs)
