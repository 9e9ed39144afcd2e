"""Products of strided matrices."""

import struct
from dataclasses import replace

import torch
from torch import Tensor

from opshim.impls.opencl.products import clblast, tuning
from opshim.impls.opencl.products.contraction import Access, Contraction, Triangle
from opshim.impls.opencl.products.schedules import THIN_ROWS
from opshim.impls.opencl.runtime.api import aligned, empty

_GEOMETRY = struct.Struct("17i")


def multiply(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    out: Tensor | None = None,
    triangle: Triangle = Triangle.NONE,
    precision: torch.dtype | None = None,
) -> Tensor:
    """alpha * a @ b + beta * bias, for matrices with up to two batch dimensions and any strides.

    `out` must not overlap an input: while a product is tuned, it is written many times.
    With a 16-bit `precision` any of the tensors may be float32, and is rounded to it.
    """
    if out is None:
        out = empty((*a.shape[:-1], b.shape[-1]), a.dtype)
    work = describe(a, b, out, bias, alpha, beta, triangle)
    if precision and any(x is not None and x.dtype is not precision for x in (a, b, bias, out)):
        tuning.run(replace(work, narrow=precision))
    elif not clblast.run_if_faster(work):
        tuning.run(work)
    return out


def describe(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    bias: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    triangle: Triangle = Triangle.NONE,
) -> Contraction:
    """The product as a contraction, whose tensors all have four dimensions."""
    a, b, c = (x if x.dim() == 4 else x.view(*(1,) * (4 - x.dim()), *x.shape) for x in (a, b.mT, c))
    bias = None if bias is None or beta == 0 else bias.expand(c.shape)
    if triangle is Triangle.NONE and _better_transposed(c):
        a, b, c = b, a, c.mT
        bias = None if bias is None else bias.mT
    strides = [
        strides_of(a),
        strides_of(b),
        strides_of(c),
        (0,) * 4 if bias is None else strides_of(bias),
    ]
    outer, inner, m, n = c.shape
    geometry = _GEOMETRY.pack(
        inner, *(s[d] for d in (0, 1) for s in strides), *(x for s in strides for x in s[2:])
    )
    return Contraction(
        operands="matrix.cl",
        defines=(),
        geometry=geometry,
        a=a,
        b=b,
        c=c,
        bias=bias,
        m=m,
        n=n,
        k=a.shape[3],
        batches=outer * inner,
        a_access=_access(a),
        b_access=_access(b),
        c_width=vector_width(c, 3),
        alpha=alpha,
        beta=beta,
        triangle=triangle,
    )


def _better_transposed(c: Tensor) -> bool:
    m, n = c.shape[2:]
    if min(m, n) <= THIN_ROWS:
        return n < m
    return c.stride(2) < c.stride(3)


def strides_of(x: Tensor) -> tuple[int, ...]:
    # A dimension of one element may have any stride, however large.
    return tuple(s if size > 1 else 0 for size, s in zip(x.shape, x.stride(), strict=True))


def _access(x: Tensor) -> Access:
    across, along = strides_of(x)[2:]
    along_k = not across or 0 < along < across
    return Access(along_k, vector_width(x, 3 if along_k else 2))


def vector_width(x: Tensor, dim: int) -> int:
    """How many elements along `dim` can be loaded at once."""
    strides = strides_of(x)
    others = (stride for d, stride in enumerate(strides) if d != dim)
    whole = strides[dim] == 1 and not any(size % 4 for size in (x.shape[dim], *others))
    return 4 if whole and aligned(x) else 1
