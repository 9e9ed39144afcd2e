"""Batch norm, weight norm and softmax."""

from typing import Any

import torch
from torch import Tensor

from opshim.impls.decompositions.common import aten, need, widen
from opshim.impls.decompositions.registry import decomposes

decomposes("_native_batch_norm_legit")(aten.native_batch_norm)


@decomposes("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(x: Tensor, weight: Any, bias: Any, *settings: Any) -> Any:
    need(settings[0], "the batch's own statistics")
    return aten.native_batch_norm(x, weight, bias, None, None, *settings)


@decomposes("_batch_norm_with_update")
def batch_norm_with_update(*args: Any) -> Any:
    reserve = args[0].new_empty(0, dtype=torch.uint8)
    return *aten.native_batch_norm(*args[:5], True, *args[5:]), reserve


@decomposes("_softmax_backward_data")
def softmax_backward(grad: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    need(y.is_floating_point() and grad.dtype == y.dtype == input_dtype, "one real type")
    need(grad.shape == y.shape, "a gradient like the result")
    grad, y = widen(grad), widen(y)
    return (y * (grad - (grad * y).sum(dim, keepdim=True))).to(input_dtype).contiguous()


def _other_dims(v: Tensor, g: Tensor, dim: int) -> list[int]:
    need(v.is_floating_point() and v.dtype == g.dtype, "one real floating-point type")
    need(v.dim() > 1 and dim in (0, v.dim() - 1), "the first or the last of several dimensions")
    need(g.dim() == v.dim() and g.numel() == g.shape[dim] == v.shape[dim], "a gain for each slice")
    return [each for each in range(v.dim()) if each != dim]


@decomposes("_weight_norm_interface")
def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    norm = widen(v).square().sum(_other_dims(v, g, dim), keepdim=True).sqrt()
    return (widen(v) * (widen(g) / norm)).to(v.dtype), norm


@decomposes("_weight_norm_interface_backward")
def weight_norm_backward(
    grad: Tensor, v: Tensor, g: Tensor, norm: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    to_gain = (widen(grad) * widen(v)).sum(_other_dims(v, g, dim), keepdim=True) / norm
    to_direction = (widen(grad) - widen(v) * (to_gain / norm)) * (widen(g) / norm)
    return to_direction.to(v.dtype), to_gain.to(g.dtype)
