"""Losses that pick a class by its index. Cross-entropy is log-softmax and then one of these."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opshim.impls.opencl.codegen.folds import Pass, fold
from opshim.impls.opencl.codegen.loops import each
from opshim.impls.opencl.codegen.operands import Argument, across, coordinate, source, write
from opshim.impls.opencl.kernels._checks import accumulator, expect, expect_alike, expect_floats
from opshim.impls.opencl.runtime.api import aten, empty, kernel, zeros

NONE, MEAN, SUM = range(3)

_COUNTS = "label != ignored && CHECK_INDEX(label, classes)"
_WEIGHT = "(weighted ? weights_get((int)label * weight_stride) : 1)"
_TOTALS = Pass(
    (("C", "loss", "0"), ("C", "mass", "0")),
    f"""if ({_COUNTS}) {{
        const C weight = {_WEIGHT};
        a.loss -= weight * x_get((int)label * stride);
        a.mass += weight;
    }}""",
    "a.loss += b.loss; a.mass += b.mass;",
)


def _class_weights(x: Tensor, weight: Tensor | None, classes: int) -> dict[str, Argument]:
    expect_floats(x, weight)
    expect(weight is None or weight.shape == (classes,), "a weight for each class")
    weights = empty((0,), x.dtype) if weight is None else weight
    return {
        "weights": source(weights),
        "weight_stride": weights.stride(0),
        "weighted": weight is not None,
        "classes": classes,
    }


def _labels(x: Tensor, target: Tensor) -> tuple[int, Tensor]:
    """The dimension of the classes, and the targets with size 1 in it."""
    expect_alike(target)
    expect(target.dtype in (torch.int64, torch.uint8), "int64 targets")
    if x.dim() == 1:
        expect(target.dim() <= 1 and target.numel() == 1, "one target")
        return 0, target.reshape(1)
    expect(x.dim() and target.shape == (x.shape[0], *x.shape[2:]), "a target for each sample")
    return 1, target.unsqueeze(1)


def _nll_loss(
    ranks: Any, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    expect(x.dim() in ranks, "a vector, a matrix or a batch of images, as the op says")
    dim, labels = _labels(x, target)
    operands: dict[str, Argument] = {
        "label": labels,
        "x": source(x, across(x, dim)),
        "stride": x.stride(dim),
        "ignored": ignored,
        **_class_weights(x, weight, x.shape[dim]),
    }
    compute, name = accumulator(x.dtype), "nll_loss or cross_entropy (a target)"
    if reduction == NONE and dim:
        out = empty(target.shape, x.dtype)
        each(
            labels.shape,
            f"if ({_COUNTS}) out = -{_WEIGHT} * x_get((int)label * stride);",
            compute=compute,
            checks=name,
            out=write(out.unsqueeze(1)),
            more=operands,
        )
        return out, zeros((), x.dtype)
    out, total = empty((), x.dtype), empty((), x.dtype)
    fold(
        labels.shape,
        range(x.dim()),
        _TOTALS,
        inner=operands,
        outer={"out": write(out), "total": write(total), "average": reduction == MEAN},
        finish="out = average ? loss / mass : loss; total = mass;",
        compute=compute,
        checks=name,
    )
    return out, total


kernel(aten.nll_loss_forward.default)(partial(_nll_loss, (1, 2)))
kernel(aten.nll_loss2d_forward.default)(partial(_nll_loss, (4,)))


@kernel(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Tensor:
    expect_floats(x, grad, total)
    dim, labels = _labels(x, target)
    unreduced = reduction == NONE and dim
    expect(grad.shape == target.shape if unreduced else grad.numel() == 1, "the loss's gradient")
    out = empty(x.shape, x.dtype)
    each(
        x.shape,
        f"""if (label == candidate && label != ignored)
            out = -{_WEIGHT} * (average ? grad / total : grad);""",
        compute=accumulator(x.dtype),
        out=write(out),
        label=labels,
        candidate=coordinate(dim, x.dim()),
        grad=grad.unsqueeze(1) if unreduced else grad.reshape(()),
        total=total,
        ignored=ignored,
        average=reduction == MEAN,
        more=_class_weights(x, weight, x.shape[dim]),
    )
    return out
