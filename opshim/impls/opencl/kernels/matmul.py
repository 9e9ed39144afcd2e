"""Matrix, matrix-vector and dot products."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opshim.impls.opencl.kernels._checks import expect, expect_alike
from opshim.impls.opencl.products.matrices import multiply
from opshim.impls.opencl.runtime.api import aten, empty, kernel
from opshim.impls.opencl.runtime.layout import check_writable, may_overlap
from opshim.impls.shapes import broadcasts


def _product(
    a: Tensor,
    b: Tensor,
    ranks: tuple[int, int],
    bias: Tensor | None = None,
    beta: Any = 1,
    alpha: Any = 1,
    out: Tensor | None = None,
) -> Tensor:
    """alpha * a @ b + beta * bias, where a and b must have these ranks."""
    expect_alike(a, b, bias, out)
    expect(a.dtype is not torch.bool, "numbers")
    expect((a.dim(), b.dim()) == ranks, f"operands of {ranks[0]} and {ranks[1]} dimensions")
    shape = a.shape[:-1] if b.dim() == 1 else (*a.shape[:-1], b.shape[-1])
    left, right = (a.unsqueeze(0) if a.dim() == 1 else a), (b.unsqueeze(1) if b.dim() == 1 else b)
    expect((*left.shape[:-2], left.shape[-1]) == right.shape[:-1], "shapes that can be multiplied")
    whole = (*left.shape[:-1], right.shape[-1])
    if bias is not None:
        expect(broadcasts(bias.shape, shape), "a bias that broadcasts to the product")
        bias = bias.unsqueeze(-1) if b.dim() == 1 else bias
    if not a.is_floating_point():
        expect(all(isinstance(factor, int) for factor in (alpha, beta)), "integer factors")
    if alpha == 0:  # as in BLAS, the operands are not read, so their NaNs do not spread
        left, right = left[..., :0], right[..., :0, :]
    inputs = [x for x in (a, b, bias) if x is not None]
    if out is not None and out.shape == shape and not any(may_overlap(out, x) for x in inputs):
        check_writable(out)
        result = out
    else:
        result = empty(shape, a.dtype)
    multiply(left, right, bias, alpha, beta, result if shape == whole else result.view(whole))
    if out is None or out is result:
        return result
    return (out if out.shape == shape else out.resize_(shape)).copy_(result)


def _biased(ranks: tuple[int, int], bias: Tensor, a: Tensor, b: Tensor, **options: Any) -> Tensor:
    return _product(a, b, ranks, bias, **options)


kernel(aten.mm.default, aten.mm.out)(partial(_product, ranks=(2, 2)))
kernel(aten.bmm.default, aten.bmm.out)(partial(_product, ranks=(3, 3)))
kernel(aten.mv.default)(partial(_product, ranks=(2, 1)))
kernel(aten.dot.default, aten.vdot.default)(partial(_product, ranks=(1, 1)))
kernel(aten.addmm.default, aten.addmm.out)(partial(_biased, (2, 2)))
kernel(aten.baddbmm.default, aten.baddbmm.out)(partial(_biased, (3, 3)))
kernel(aten.addmv.default)(partial(_biased, (2, 1)))


@kernel(aten.addbmm.default)
def addbmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """The sum over the batch is one product, with the batch as part of the summed axis."""
    expect(a.dim() == b.dim() == 3 and len(a) == len(b), "two batches of one size")
    expect(a.shape[2] == b.shape[1], "shapes that can be multiplied")
    return _product(a.transpose(0, 1).flatten(1), b.flatten(0, 1), (2, 2), bias, beta, alpha)


@kernel(aten._addmm_activation.default)
def addmm_activation(
    bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1, use_gelu: bool = False
) -> Tensor:
    out = _product(a, b, (2, 2), bias, beta, alpha)
    return aten.gelu(out) if use_gelu else out.relu_()


@kernel(aten._int_mm.default)
def int_mm(a: Tensor, b: Tensor) -> Tensor:
    expect(a.dtype is b.dtype is torch.int8, "int8 matrices")
    return _product(a.int(), b.int(), (2, 2))
