"""What layer, group and batch normalisation share.

All three compute `(x - mean) * rstd * weight + bias`. They differ in the dimensions that the
statistics cover and in those that the parameters vary along.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from opshim.impls.opencl.codegen.folds import Pass, fold, sums
from opshim.impls.opencl.codegen.loops import each
from opshim.impls.opencl.codegen.operands import Argument, write
from opshim.impls.opencl.kernels._checks import accumulator, expect, expect_floats
from opshim.impls.opencl.kernels.reductions import MOMENTS, Reduction
from opshim.impls.opencl.runtime.api import empty

Triple = tuple[Tensor, Tensor, Tensor]
Gradients = tuple[Tensor | None, ...]

NORMAL = "((x - mean) * rstd)"
OUTPUT = f"out = {NORMAL} * weight + bias;"
# `drift` and `tilt` are the sums of `grad * weight` and of its product with the normalised input.
INPUT_GRADIENT = f"out = rstd * (grad * weight - (drift + {NORMAL} * tilt) * share);"
# Welford's mean of an infinity is NaN. The plain sum gives the infinity that the CPU reports.
_STATISTICS = Pass(
    (*MOMENTS.fields, ("C", "total", "0")),
    f"a.total += x; {MOMENTS.step}",
    f"a.total += b.total; {MOMENTS.merge}",
    f"""{MOMENTS.then} const C mean = isfinite(centre) ? centre : total;
    const C var = spread / seen, rstd = rsqrt(var + eps);""",
)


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
    return tuple(g if wanted else None for g, wanted in zip(gradients, mask, strict=True))


def share_of(count: int) -> float:
    return 1 / max(count, 1)


def in_one_launch(rows: Reduction) -> bool:
    """Whether a work-group gets through a row twice sooner than two more launches would start."""
    x = rows.x
    adjacent = any(x.stride(d) == 1 and x.shape[d] > 1 for d in rows.dims)
    return rows.count <= (1 << 16 if adjacent else 1 << 9)


def normalise(
    out: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Argument, bias: Argument
) -> None:
    each(
        x.shape,
        OUTPUT,
        compute=accumulator(x.dtype),
        out=write(out),
        x=x,
        mean=mean,
        rstd=rstd,
        weight=weight,
        bias=bias,
    )


def standardise(
    out: Tensor,
    rows: Reduction,
    weight: Argument,
    bias: Argument,
    eps: float,
    last: str = "",
    **for_last: Argument,
) -> tuple[Tensor, Tensor]:
    """Normalise by each row's own statistics, and return its `mean` and `rstd` at full precision.

    The C statements `last` see `mean` and `var`, and run only once nothing can be declined.
    """
    x, compute = rows.x, accumulator(rows.x.dtype)
    mean, rstd = empty(rows.kept, compute), empty(rows.kept, compute)
    outer: dict[str, Argument] = {"means": write(mean), "rstds": write(rstd), "eps": float(eps)}
    save = "means = mean; rstds = rstd;"
    reduce = functools.partial(fold, x.shape, rows.dims, _STATISTICS, compute=compute)
    if in_one_launch(rows):
        inner = {"x": x, "weight": weight, "bias": bias, "out": write(out)}
        reduce(inner=inner, outer=outer | for_last, apply=OUTPUT, finish=save + last)
        return mean, rstd
    var = empty(rows.kept, compute)
    reduce(inner={"x": x}, outer=outer | {"vars": write(var)}, finish=f"{save} vars = var;")
    normalise(out, x, mean, rstd, weight, bias)
    if last:
        each(rows.kept, last, compute=compute, mean=mean, var=var, more=for_last)
    return mean, rstd


def parameter_gradients(
    grad: Tensor,
    x: Tensor,
    mean: Argument,
    rstd: Tensor,
    dims: Sequence[int],
    apply: str = "",
    **for_apply: Argument,
) -> tuple[Tensor, Tensor]:
    """The sums over `dims` that are the gradients of the weight and the bias, at full precision.

    The C statements `apply` then run at each point, and see the two as `tilt` and `drift`.
    """
    compute = accumulator(x.dtype)
    shape = [1 if d in dims else n for d, n in enumerate(x.shape)]
    of_weight, of_bias = empty(shape, compute), empty(shape, compute)
    fold(
        x.shape,
        dims,
        sums(tilt=f"grad * {NORMAL}", drift="grad"),
        inner={"x": x, "grad": grad, "mean": mean, "rstd": rstd, **for_apply},
        outer={"of_weight": write(of_weight), "of_bias": write(of_bias)},
        apply=apply,
        finish="of_weight = tilt; of_bias = drift;",
        compute=compute,
    )
    return of_weight, of_bias
