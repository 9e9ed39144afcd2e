"""What layer, group and batch normalisation share.

All three compute `(x - mean) * rstd * weight + bias`. They differ in the dimensions that the
statistics cover and in those that the parameters vary along.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from opshim.impls.opencl.api import empty
from opshim.impls.opencl.ops._checks import accumulator, expect, expect_floats
from opshim.impls.opencl.ops._each import each
from opshim.impls.opencl.ops._fold import fold, sums
from opshim.impls.opencl.ops._operands import Argument, write
from opshim.impls.opencl.ops.reductions import MOMENTS, Reduction

Triple = tuple[Tensor, Tensor, Tensor]
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]

NORMAL = "((x - mean) * rstd)"
# `drift` and `tilt` are the sums of `grad * weight` and of its product with the normalised input.
INPUT_GRADIENT = f"out = rstd * (grad * weight - (drift + {NORMAL} * tilt) * share);"


def parameter_dtype(x: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> torch.dtype:
    """Check the parameters. Beside 16-bit input they may be float32, and the statistics follow."""
    expect_floats(x)
    given = [p for p in parameters if p is not None]
    if not given:
        return x.dtype
    expect_floats(*given)
    expect(given[0].dtype in (x.dtype, accumulator(x.dtype)), "parameters of the input's dtype")
    expect(all(list(p.shape) == list(shape) for p in given), f"parameters of shape {list(shape)}")
    return given[0].dtype


def shaped(parameter: Tensor | None, shape: Sequence[int], default: float) -> Argument:
    return default if parameter is None else parameter.view(shape)


def masked(mask: Sequence[bool], *gradients: Tensor | None) -> Gradients:
    first, second, third = (
        g if wanted else None for g, wanted in zip(gradients, mask, strict=True)
    )
    return first, second, third


def share_of(count: int) -> float:
    return 1 / max(count, 1)


def statistics(rows: Reduction, eps: float) -> list[Tensor]:
    """The mean, the reciprocal standard deviation and the variance, at full precision."""
    compute = accumulator(rows.x.dtype)
    return rows.run(
        [MOMENTS],
        "mean = centre; var = spread / seen; rstd = rsqrt(var + eps);",
        dict.fromkeys(("mean", "rstd", "var"), compute),
        compute,
        eps=float(eps),
    )


def normalise(
    out: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Argument, bias: Argument
) -> None:
    each(
        x.shape,
        f"out = {NORMAL} * weight + bias;",
        compute=accumulator(x.dtype),
        out=write(out),
        x=x,
        mean=mean,
        rstd=rstd,
        weight=weight,
        bias=bias,
    )


def parameter_gradients(
    grad: Tensor, x: Tensor, mean: Argument, rstd: Tensor, dims: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The sums over `dims` that are the gradients of the weight and the bias, at full precision."""
    compute = accumulator(x.dtype)
    shape = [1 if d in dims else n for d, n in enumerate(x.shape)]
    of_weight, of_bias = empty(shape, compute), empty(shape, compute)
    fold(
        x.shape,
        dims,
        sums(tilt=f"grad * {NORMAL}", drift="grad"),
        inner={"x": x, "grad": grad, "mean": mean, "rstd": rstd},
        outer={"of_weight": write(of_weight), "of_bias": write(of_bias)},
        finish="of_weight = tilt; of_bias = drift;",
        compute=compute,
    )
    return of_weight, of_bias
