"""Losses for which torch's decomposition is missing, or accepts what the CPU refuses."""

import torch
from torch import Tensor

from opshim.impls.decompositions.common import (
    floating,
    full_precision,
    need,
    need_all,
    need_within,
    pick,
    positions,
)
from opshim.impls.decompositions.registry import decomposes
from opshim.impls.shapes import reduce_loss

_NONE, _MEAN = 0, 1


@decomposes("binary_cross_entropy")
@floating
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    need(x.shape == target.shape and x.dtype == target.dtype, "a target like the input")
    need_all((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1), "probabilities")
    loss = (target - 1) * (-x).log1p().clamp(min=-100) - target * x.log().clamp(min=-100)
    return reduce_loss(loss if weight is None else loss * weight.expand_as(x), reduction)


@decomposes("nll_loss_forward", "nll_loss2d_forward")
@floating
def nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    need(x.dim() in (2, 4) and x.numel() and target.dtype == torch.int64, "a batch of classes")
    need(target.shape == (x.shape[0], *x.shape[2:]), "a target for each row")
    need(weight is None or weight.shape == x.shape[1:2], "a weight for each class")
    counted = target != ignore_index
    classes = pick(counted, target, 0)
    need_within(classes, 0, x.shape[1])
    share = counted.to(x.dtype)
    if weight is not None:
        share = pick(counted, weight.index_select(0, classes.reshape(-1)).view_as(classes), 0)
    loss = pick(counted, -x.gather(1, classes.unsqueeze(1)).squeeze(1) * share, 0)
    if reduction == _NONE:
        return loss, x.new_zeros(())
    total = share.sum()
    return loss.sum() / total if reduction == _MEAN else loss.sum(), total


def _margins(
    x: Tensor, target: Tensor, p: float, margin: float, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | float]:
    """How far each wrong class is inside the margin, which class is right, and each row's scale."""
    need(p in (1, 2) and x.dim() <= 2 and x.numel(), "rows of scores")
    rows = torch.atleast_2d(x)
    need(target.dtype == torch.int64 and target.dim() <= 1, "a vector of classes")
    need(target.numel() == len(rows), "a target for each row")
    need(weight is None or (weight.dim() <= 1 and weight.numel() == rows.shape[1]), "class weights")
    classes = target.reshape(-1, 1)
    need_within(classes, 0, rows.shape[1])
    right = positions(rows, 1) == classes
    inside = margin - rows.gather(1, classes) + rows
    scale = 1 if weight is None else weight.reshape(-1, 1).gather(0, classes)
    return pick((inside > 0) & ~right, inside, 0), right, scale / rows.shape[1]


@decomposes("multi_margin_loss")
@full_precision
def multi_margin_loss(
    x: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    inside, _, scale = _margins(x, target, p, margin, weight)
    loss = pick(inside > 0, inside.pow(p) * scale, 0).sum(1)
    return reduce_loss(loss.view(target.shape), reduction)


@decomposes("multi_margin_loss_backward")
@full_precision
def multi_margin_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    p: float,
    margin: float,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    inside, right, scale = _margins(x, target, p, margin, weight)
    slope = pick(inside > 0, (2 * inside if p == 2 else torch.ones_like(inside)) * scale, 0)
    slope = torch.where(right, -slope.sum(1, keepdim=True), slope)
    grad = grad / len(slope) if reduction == _MEAN else grad
    return (slope * grad.reshape(-1, 1)).view(x.shape)
