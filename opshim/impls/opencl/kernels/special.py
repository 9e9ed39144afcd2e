"""Special functions, which probability distributions and their gradients use."""

import math
from functools import partial

import torch
from torch import Tensor

from opshim.impls.opencl.codegen.elementwise import elementwise
from opshim.impls.opencl.kernels._checks import expect
from opshim.impls.opencl.kernels.formulas import Formula, define
from opshim.impls.opencl.runtime.api import aten, kernel

for _names, _expression in {
    "i0 special_modified_bessel_i0": "exp(fabs(a)) * special_scaled_i(0, a)",
    "special_i1 special_modified_bessel_i1": "exp(fabs(a)) * special_scaled_i(1, a)",
    "special_i0e": "special_scaled_i(0, a)",
    "special_i1e": "special_scaled_i(1, a)",
    "special_erfcx": "special_erfcx(a)",
    "special_log_ndtr": "special_log_ndtr(a)",
    "special_ndtri": "special_ndtri(a)",
    "special_zeta": "special_zeta(a, b)",
    "special_spherical_bessel_j0": "a == 0 ? 1 : isinf(a) ? 0 : sin(a) / a",
}.items():
    define(_names, _expression, result="float")


@kernel(aten.polygamma.default)
def polygamma(order: int, x: Tensor) -> Tensor:
    expect(0 <= order <= 20, "an order from 0 to 20")
    text = ("digamma(a)", "trigamma(a)", "b * special_zeta(c, a)")[min(order, 2)]
    values = {"a": x, "b": (-1.0) ** (order + 1) * math.factorial(order), "c": order + 1}
    return Formula(text, result="float").apply(values, "a", None)


def _chebyshev(shifted: bool, slope: int, offset: int, x: Tensor, degree: Tensor) -> Tensor:
    values = {"a": x, "b": degree, "c": shifted, "d": slope, "e": offset}
    formula = Formula("special_chebyshev(c != 0 ? a + a - 1 : a, b, d, e)", result="float")
    return formula.apply(values, "ab", None)


# The four kinds differ only in the polynomial of degree 1.
for _kind, _line in {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}.items():
    for _prefix in ("", "shifted_"):
        _op = getattr(aten, f"special_{_prefix}chebyshev_polynomial_{_kind}").default
        kernel(_op)(partial(_chebyshev, bool(_prefix), *_line))


@kernel(aten.frexp.Tensor)
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    expect(x.is_floating_point(), "floating-point input")
    exponent = "(isfinite(x) && x != 0 ? ilogb(x) + 1 : 0)"
    return (
        elementwise(f"ldexp(x, -{exponent})", {"x": x}),
        elementwise(exponent, {"x": x}, dtype=torch.int32),
    )
