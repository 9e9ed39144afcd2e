"""Triangular solves, LU and Cholesky, in place on batches of matrices.

Each halves its problem until a block is small enough for one launch, so that nearly all the
arithmetic of a large matrix is in matrix products.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from opshim.impls.opencl.codegen.folds import group_size
from opshim.impls.opencl.codegen.loops import each
from opshim.impls.opencl.codegen.operands import broadcast, source, target
from opshim.impls.opencl.runtime.api import effort_of, empty, program, zeros

_BLOCK = 32


def column_major(x: Tensor, batch: Sequence[int] | None = None) -> Tensor:
    """A copy in LAPACK's layout, which the CPU's results have too."""
    batch = x.shape[:-2] if batch is None else batch
    return empty((*batch, x.shape[-1], x.shape[-2]), x.dtype).mT.copy_(x)


def _middle(first: int, end: int) -> int:
    return first + -(-(end - first) // (2 * _BLOCK)) * _BLOCK


def _subtract_product(out: Tensor, a: Tensor, b: Tensor) -> None:
    if out.numel():
        out.sub_(a @ b if out.stride(-1) == 1 else (b.mT @ a.mT).mT)


def substitute(a: Tensor, b: Tensor, upper: bool, unit: bool = False) -> Tensor:
    """Overwrite `b` with the x of `a @ x = b`. Only one triangle of `a` is read."""
    size = a.shape[-1]
    if size > _BLOCK:
        early, late = slice(_middle(0, size)), slice(_middle(0, size), size)
        early, late = (late, early) if upper else (early, late)
        substitute(a[..., early, early], b[..., early, :], upper, unit)
        _subtract_product(b[..., late, :], a[..., late, early], b[..., early, :])
        substitute(a[..., late, late], b[..., late, :], upper, unit)
    elif b.numel():
        each(
            (*b.shape[:-2], b.shape[-1]),
            """for (int n = 0; n < size; n++) {
                const int i = upper ? size - 1 - n : n;
                C rest = b_get(i * stride);
                for (int m = 0; m < n; m++) {
                    const int j = upper ? size - 1 - m : m;
                    rest -= a_get(i * row_stride + j * column_stride) * b_get(j * stride);
                }
                b_set(i * stride, unit ? rest : rest / a_get(i * (row_stride + column_stride)));
            }""",
            compute=b.dtype,
            vectorize=False,
            steps=size * size,
            b=target(b, [*b.stride()[:-2], b.stride(-1)]),
            a=source(a, [*broadcast(a)[:-2], 0]),
            stride=b.stride(-2),
            row_stride=a.stride(-2),
            column_stride=a.stride(-1),
            size=size,
            upper=upper,
            unit=unit,
        )
    return b


def _launch(name: str, a: Tensor, *arguments: Tensor | int) -> None:
    group = group_size()
    built = program("kernels/factor.cl", T=a.dtype, GROUP=group)
    effort = effort_of(group, _BLOCK * (_BLOCK * sum(a.shape[-2:]) // group + 16))
    built.launch(name, a.shape[:-2].numel(), group, a, *arguments, effort=effort)


def lu(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """LAPACK's `getrf`: both triangles in one matrix, the pivots, and the first that is zero."""
    a, (*batch, rows, columns) = column_major(x), x.shape
    steps = min(rows, columns)
    pivots, info = empty((*batch, steps), torch.int32), zeros(batch, torch.int32)

    def factor(first: int, end: int) -> None:
        if end - first <= _BLOCK:
            return _launch("lu", a, pivots, info, rows, columns, first, end)
        middle = _middle(first, end)
        left, right = slice(first, middle), slice(middle, end)
        factor(first, middle)
        substitute(a[..., left, left], a[..., left, right], upper=False, unit=True)
        _subtract_product(a[..., middle:, right], a[..., middle:, left], a[..., left, right])
        factor(middle, end)

    if a.numel():
        factor(0, steps)
        substitute(a[..., :steps, :steps], a[..., :steps, steps:], upper=False, unit=True)
    return a, pivots, info


def cholesky(x: Tensor) -> tuple[Tensor, Tensor]:
    """LAPACK's `potrf`: the factor in the lower triangle, and the first minor that fails."""
    a, info = column_major(x), zeros(x.shape[:-2], torch.int32)

    def factor(first: int, end: int) -> None:
        if end - first <= _BLOCK:
            return _launch("cholesky", a, info, a.shape[-1], first, end)
        middle = _middle(first, end)
        left, right = slice(first, middle), slice(middle, end)
        factor(first, middle)
        below = a[..., right, left]
        substitute(a[..., left, left], below.mT, upper=False)
        _subtract_product(a[..., right, right], below, below.mT)
        factor(middle, end)

    if a.numel():
        factor(0, a.shape[-1])
    return a, info


def permutation(name: str, pivots: Tensor, rows: int) -> Tensor:
    """For each row of `L @ U`, the row of the matrix that it came from."""
    order = empty((*pivots.shape[:-1], rows), torch.int64)
    each(
        pivots.shape[:-1],
        """for (int i = 0; i < rows; i++) order_set(i, i);
        for (int i = 0; i < count; i++) {
            const int other = pivots_get(i * stride) - 1;
            if (!CHECK(other >= 0 && other < rows)) continue;
            const long held = order_get(i);
            order_set(i, order_get(other));
            order_set(other, held);
        }""",
        checks=f"{name}: each pivot must be between 1 and the number of rows",
        vectorize=False,
        steps=rows + pivots.shape[-1],
        order=target(order, order.stride()[:-1]),
        pivots=source(pivots, pivots.stride()[:-1]),
        stride=pivots.stride(-1),
        count=pivots.shape[-1],
        rows=rows,
    )
    return order
