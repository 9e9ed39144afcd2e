"""Layer, RMS and group normalisation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opshim.impls.opencl.codegen.folds import fold, sums
from opshim.impls.opencl.codegen.loops import each
from opshim.impls.opencl.codegen.operands import Argument, write
from opshim.impls.opencl.kernels._checks import accumulator, empty_as, expect
from opshim.impls.opencl.kernels._normalise import (
    INPUT_GRADIENT,
    NORMAL,
    OUTPUT,
    Gradients,
    Triple,
    masked,
    parameter_dtype,
    parameter_gradients,
    shaped,
    share_of,
    standardise,
)
from opshim.impls.opencl.kernels.reductions import Reduction
from opshim.impls.opencl.runtime.api import aten, empty, kernel


def _layer_shapes(x: Tensor, normalized: Sequence[int]) -> tuple[range, list[int]]:
    leading = x.dim() - len(normalized)
    expect(normalized and leading >= 0, "a normalized shape that fits the input")
    expect(list(x.shape[leading:]) == list(normalized), "a normalized shape that fits the input")
    return range(leading, x.dim()), [*x.shape[:leading], *[1] * len(normalized)]


@kernel(aten.native_layer_norm.default)
def layer_norm(
    x: Tensor, normalized: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Triple:
    dims, kept = _layer_shapes(x, normalized)
    dtype = parameter_dtype(x, normalized, weight, bias)
    out, mean, rstd = empty(x.shape, x.dtype), empty(kept, dtype), empty(kept, dtype)
    count = math.prod(normalized)
    fold(
        x.shape,
        dims,
        sums("const C mean = total / max(count, 1);", total="x"),
        sums("const C rstd = rsqrt(spread / count + eps);", spread="(x - mean) * (x - mean)"),
        inner={
            "x": x,
            "weight": shaped(weight, normalized, 1.0),
            "bias": shaped(bias, normalized, 0.0),
            "out": write(out),
        },
        outer={"means": write(mean), "rstds": write(rstd), "count": count, "eps": float(eps)},
        apply=OUTPUT,
        finish="means = mean; rstds = rstd;",
        compute=accumulator(x.dtype),
    )
    return out, mean, rstd


@kernel(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    normalized: Sequence[int],
    means: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Sequence[bool],
) -> Gradients:
    """Without `means`, the input was not centred."""
    dims, kept = _layer_shapes(x, normalized)
    dtype = parameter_dtype(x, normalized, weight, bias)
    given = [t for t in (means, rstd) if t is not None]
    expect(all(t.numel() == math.prod(kept) for t in given), "statistics for each row")
    mean: Argument = 0.0 if means is None else means.reshape(kept)
    rstd = rstd.reshape(kept)
    out = of_weight = of_bias = None
    if mask[0]:
        out = empty(x.shape, x.dtype)
        fold(
            x.shape,
            dims,
            sums(drift="0" if means is None else "grad * weight", tilt=f"grad * weight * {NORMAL}"),
            inner={
                "x": x,
                "grad": grad,
                "weight": shaped(weight, normalized, 1.0),
                "out": write(out),
            },
            outer={"mean": mean, "rstd": rstd, "share": share_of(math.prod(normalized))},
            apply=INPUT_GRADIENT,
            compute=accumulator(x.dtype),
        )
    if mask[1] or mask[2]:
        totals = parameter_gradients(grad, x, mean, rstd, range(dims.start))
        of_weight, of_bias = (total.view(normalized).to(dtype) for total in totals)
    return masked(mask, out, of_weight, of_bias)


def rms_norm(
    x: Tensor, normalized: Sequence[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    dims, kept = _layer_shapes(x, normalized)
    parameter_dtype(x, normalized, weight)
    compute = accumulator(x.dtype)
    out, rstd = empty(x.shape, x.dtype), empty(kept, compute)
    fold(
        x.shape,
        dims,
        sums("const C rstd = rsqrt(squares / count + eps);", squares="x * x"),
        inner={"x": x, "weight": shaped(weight, normalized, 1.0), "out": write(out)},
        outer={
            "rstds": write(rstd),
            "count": math.prod(normalized),
            "eps": float(torch.finfo(compute).eps if eps is None else eps),
        },
        apply="out = x * rstd * weight;",
        finish="rstds = rstd;",
        compute=compute,
    )
    return out, rstd


def rms_norm_backward(grad: Tensor, x: Tensor, *rest: Any) -> Gradients:
    normalized, rstd, weight, mask = rest
    wanted = (mask[0], mask[1] and weight is not None, False)
    return layer_norm_backward(grad, x, normalized, None, rstd, weight, None, wanted)[:2]


if hasattr(aten, "_fused_rms_norm_backward"):  # older versions of torch only decompose it
    kernel(aten._fused_rms_norm.default)(rms_norm)
    kernel(aten._fused_rms_norm_backward.default)(rms_norm_backward)


def _grouped(x: Tensor, batch: int, channels: int, area: int, groups: int) -> Tensor:
    expect(groups > 0 and channels % groups == 0, "channels that divide into groups")
    expect(x.numel() == batch * channels * area, "sizes that match the input")
    return x.reshape(batch, groups, channels // groups, area)


@kernel(aten.native_group_norm.default)
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> Triple:
    dtype = parameter_dtype(x, [channels], weight, bias)
    out = empty_as(x, x.shape)
    x = _grouped(x, batch, channels, area, groups)
    shape = (groups, channels // groups, 1)
    scale, shift = shaped(weight, shape, 1.0), shaped(bias, shape, 0.0)
    mean, rstd = standardise(out.view(x.shape), Reduction(x, (2, 3), True), scale, shift, eps)
    return out, mean.view(batch, groups).to(dtype), rstd.view(batch, groups).to(dtype)


@kernel(aten.native_group_norm_backward.default)
def group_norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    mask: Sequence[bool],
) -> Gradients:
    parameter_dtype(x, [channels], weight)
    expect(mean.numel() == rstd.numel() == batch * groups, "statistics for each group")
    out = empty_as(x, x.shape) if mask[0] else None
    grad, x = (_grouped(t, batch, channels, area, groups) for t in (grad, x))
    mean, rstd = mean.reshape(batch, groups, 1, 1), rstd.reshape(batch, groups, 1, 1)
    tilts, drifts = parameter_gradients(grad, x, mean, rstd, [3])
    if out is not None:
        compute = accumulator(x.dtype)
        scale = shaped(weight, (groups, channels // groups, 1), 1.0)
        tilt, drift = empty(mean.shape, compute), empty(mean.shape, compute)
        fold(
            tilts.shape,
            [2],
            sums(all_tilts="tilts * weight", all_drifts="drifts * weight"),
            inner={"tilts": tilts, "drifts": drifts, "weight": scale},
            outer={"tilt": write(tilt), "drift": write(drift)},
            finish="tilt = all_tilts; drift = all_drifts;",
            compute=compute,
        )
        each(
            x.shape,
            INPUT_GRADIENT,
            compute=compute,
            out=write(out.view(x.shape)),
            x=x,
            grad=grad,
            mean=mean,
            rstd=rstd,
            weight=scale,
            tilt=tilt,
            drift=drift,
            share=share_of(channels // groups * area),
        )
    of_weight, of_bias = (
        totals.view(batch, channels).sum(0).to(mean.dtype) if wanted else None
        for totals, wanted in ((tilts, mask[1]), (drifts, mask[2]))
    )
    return out, of_weight, of_bias
