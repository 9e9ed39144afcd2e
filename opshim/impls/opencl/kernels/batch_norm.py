"""Batch normalisation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opshim.impls.opencl.codegen.loops import each
from opshim.impls.opencl.codegen.operands import Argument, broadcast, target, write
from opshim.impls.opencl.kernels._checks import accumulator, empty_as, expect
from opshim.impls.opencl.kernels._normalise import (
    NORMAL,
    Gradients,
    Triple,
    in_one_launch,
    masked,
    normalise,
    parameter_dtype,
    parameter_gradients,
    shaped,
    share_of,
    standardise,
)
from opshim.impls.opencl.kernels.reductions import Reduction
from opshim.impls.opencl.runtime.api import aten, empty, kernel
from opshim.impls.shapes import along

_UPDATE = """
running_mean_set(0, momentum * mean + (1 - momentum) * running_mean_get(0));
running_var_set(0, momentum * (var * count / (count - 1)) + (1 - momentum) * running_var_get(0));
"""
_GRADIENT = f"out = rstd * weight * (training ? grad - (drift + {NORMAL} * tilt) * share : grad);"


def _reciprocal_deviation(var: Tensor, eps: float) -> Tensor:
    out = empty(var.shape, accumulator(var.dtype))
    body = "out = rsqrt(var + eps);"
    each(var.shape, body, compute=out.dtype, out=write(out), var=var, eps=float(eps))
    return out


def _per_channel(x: Tensor) -> Reduction:
    expect(x.dim() >= 2 and x.numel(), "a batch of channels that is not empty")
    return Reduction(x, [0, *range(2, x.dim())], True)


@kernel(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Triple:
    rows = _per_channel(x)
    dtype = parameter_dtype(x, [x.shape[1]], weight, bias, running_mean, running_var)
    expect((running_mean is None) == (running_var is None), "both running statistics or neither")
    out = empty_as(x, x.shape)
    scale, shift = shaped(weight, rows.kept, 1.0), shaped(bias, rows.kept, 0.0)
    if not training:
        expect(running_mean is not None, "running statistics")
        assert running_mean is not None and running_var is not None
        rstd = _reciprocal_deviation(running_var, eps).view(rows.kept)
        normalise(out, x, running_mean.view(rows.kept), rstd, scale, shift)
        return out, empty((0,), dtype), empty((0,), dtype)

    running: dict[str, Argument] = {}
    if running_mean is not None and running_var is not None:
        running = {
            "running_mean": target(running_mean, broadcast(running_mean.view(rows.kept))),
            "running_var": target(running_var, broadcast(running_var.view(rows.kept))),
            "momentum": float(momentum),
            "count": rows.count,
        }
    mean, rstd = standardise(out, rows, scale, shift, eps, _UPDATE if running else "", **running)
    return out, mean.view(-1).to(dtype), rstd.view(-1).to(dtype)


@kernel(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(x: Tensor, weight: Any, bias: Any, *settings: Any) -> Triple:
    return batch_norm(x, weight, bias, None, None, *settings)


@kernel(aten._batch_norm_with_update.default)
def batch_norm_with_update(*args: Any) -> tuple[Tensor, ...]:
    reserve = empty((0,), torch.uint8)
    x, weight, bias, mean, var, momentum, eps = args
    return *batch_norm(x, weight, bias, mean, var, True, momentum, eps), reserve


@kernel(aten.native_batch_norm_backward.default, aten.batch_norm_backward.default)
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    saved_mean: Tensor | None,
    saved_rstd: Tensor | None,
    training: bool,
    eps: float,
    mask: Sequence[bool],
    reserve: Tensor | None = None,
) -> Gradients:
    rows = _per_channel(x)
    mean, rstd = (saved_mean, saved_rstd) if training else (running_mean, running_var)
    expect(mean is not None and rstd is not None, "the statistics of the forward pass")
    assert mean is not None and rstd is not None
    dtype = parameter_dtype(x, [x.shape[1]], weight, mean, rstd)
    compute = accumulator(x.dtype)
    if not training:
        rstd = _reciprocal_deviation(rstd, eps)
    mean, rstd = along(mean, 1, x.dim()), along(rstd, 1, x.dim())
    out = empty_as(x, x.shape) if mask[0] else None
    operands: dict[str, Argument] = {}
    if out is not None:
        scale, share = shaped(weight, rows.kept, 1.0), share_of(rows.count)
        operands = {"out": write(out), "weight": scale, "share": share, "training": training}
    if operands and in_one_launch(rows):
        tilt, drift = parameter_gradients(grad, x, mean, rstd, rows.dims, _GRADIENT, **operands)
    else:
        tilt, drift = parameter_gradients(grad, x, mean, rstd, rows.dims)
        if operands:
            operands.update(x=x, grad=grad, mean=mean, rstd=rstd, tilt=tilt, drift=drift)
            each(x.shape, _GRADIENT, compute=compute, more=operands)
    return masked(mask, out, tilt.view(-1).to(dtype), drift.view(-1).to(dtype))
