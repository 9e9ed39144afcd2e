"""The part of torch's decomposition table that can stand in for a kernel.

torch writes these for its compiler, which tolerates differences that opshim does not.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from opshim._torch import decomp
from opshim._torch.ops import Op
from opshim._torch.schema import describe

_LEFT_OUT = {
    "it is memory or metadata, which every other op is built on": """
        _to_copy clone empty_like empty_strided new_empty new_empty_strided fill zero item
        lift lift_fresh detach resize_as is_same_size sym_numel _unsafe_view _reshape_alias
    """,
    "it is the same op again, under a prim's name": """
        acos acosh asin asinh atan atan2 atanh add sub mul div bitwise_and bitwise_or bitwise_xor
        bitwise_not bitwise_left_shift bitwise_right_shift cat ceil cos cosh digamma eq erf erfc
        erfinv exp exp2 expm1 floor fmax fmin fmod frexp gcd ge gt hypot i0 igamma igammac le
        lgamma log log10 log1p log2 lt maximum minimum ne neg nextafter reciprocal remainder round
        rsqrt sign signbit sin sinh sqrt tan tanh trunc where abs amax amin flip prod
        special_bessel_j0 special_bessel_j1 special_erfcx special_i0e special_i1 special_i1e
        special_ndtri special_spherical_bessel_j0 special_zeta conj_physical
    """,
    "it takes memory quadratic in the length": "cumsum cumprod",
}
LEFT_OUT = {name: reason for reason, names in _LEFT_OUT.items() for name in names.split()}


def find(op: Op) -> Callable[..., Any] | None:
    """torch's decomposition of a functional op, unless it is left out.

    A random op is never decomposed: a seeded run must draw the numbers that the CPU would.
    """
    name = op.name()
    if name.removeprefix("aten::").partition(".")[0] in LEFT_OUT:
        return None
    if op._schema.is_mutable or describe(op).is_view or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    return decomp.torch_decomposition(name)
