"""Cholesky, LU and triangular solves as torch's ops, with inverses and determinants."""

import functools
from typing import Any

import torch
from torch import Tensor

from opshim._torch.ops import Op, overloads
from opshim.impls.opencl.codegen.loops import each
from opshim.impls.opencl.codegen.operands import coordinate, source, write
from opshim.impls.opencl.kernels._checks import expect, expect_alike
from opshim.impls.opencl.kernels._factor import cholesky, column_major, lu, permutation, substitute
from opshim.impls.opencl.runtime.api import aten, empty, kernel, zeros
from opshim.impls.opencl.runtime.layout import broadcast_shape


def _expect_matrices(a: Tensor, *others: Tensor, square: bool = True) -> None:
    expect(a.dtype in (torch.float32, torch.float64), "float32 or float64")
    expect_alike(a, *others)
    expect(all(x.dim() >= 2 for x in (a, *others)), "matrices")
    expect(not square or a.shape[-1] == a.shape[-2], "square matrices")


def _batch(a: Tensor, b: Tensor, left: bool = True) -> list[int]:
    """The batch dimensions of a system."""
    _expect_matrices(a, b)
    expect(a.shape[-1] == b.shape[-2 if left else -1], "a right-hand side of the matrix's size")
    return broadcast_shape([torch.empty((), device="cpu").expand(x.shape[:-2]) for x in (a, b)])


def _identity(a: Tensor) -> Tensor:
    out = zeros(a.shape, a.dtype).mT
    out.diagonal(0, -2, -1).fill_(1)
    return out


def _check(info: Tensor, name: str, wanted: bool = True) -> None:
    """Raises torch's own error. That reads one flag, and so waits for the device."""
    if wanted:
        aten._linalg_check_errors(info, name, is_matrix=not info.dim())


# Torch hands this op its lazily negated views as they are, and a plan does not tell them apart.
@kernel(aten.linalg_solve_triangular.default, replay=False)
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    batch, a = _batch(a, b, left), a.resolve_neg()
    if left:
        return substitute(a, column_major(b, batch), upper, unitriangular)
    return substitute(a.mT, column_major(b.mT, batch), not upper, unitriangular).mT


@kernel(aten.linalg_solve_triangular.out, replay=False)
def solve_triangular_into(a: Tensor, b: Tensor, *, out: Tensor, **options: bool) -> Tensor:
    expect_alike(a, out)
    result = solve_triangular(a, b, **options)
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


@kernel(aten.triangular_solve.default)
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    batch = _batch(a, b)
    x = column_major(b, batch)
    substitute(a.mT if transpose else a, x, upper != transpose, unitriangular)
    return x, column_major(a, batch)


@kernel(aten.linalg_cholesky_ex.default)
def cholesky_ex(
    a: Tensor, *, upper: bool = False, check_errors: bool = False
) -> tuple[Tensor, Tensor]:
    _expect_matrices(a)
    factor, info = cholesky(a.mT if upper else a)
    _check(info, "linalg.cholesky_ex", check_errors)
    transposed = factor.mT.triu()
    return column_major(transposed) if upper else transposed.mT, info


@kernel(*overloads("aten::cholesky.default"))  # torch 2.14 no longer has it
def old_cholesky(a: Tensor, upper: bool = False) -> Tensor:
    factor, info = cholesky_ex(a, upper=upper)
    _check(info, "cholesky")
    return factor


@kernel(aten._cholesky_solve_helper.default)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    x, lower = column_major(b, _batch(factor, b)), factor.mT if upper else factor
    return substitute(lower.mT, substitute(lower, x, upper=False), upper=True)


@kernel(aten.cholesky_inverse.default)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    _expect_matrices(factor)
    if factor.numel():
        found, first = (factor.diagonal(0, -2, -1) == 0).max(-1)
        _check(((first + 1) * found).int(), "cholesky_inverse")
    inverse = substitute(factor.mT if upper else factor, _identity(factor), upper=False)
    return (inverse.mT @ inverse).mT


@kernel(aten.linalg_lu_factor_ex.default)
def lu_factor(
    a: Tensor, *, pivot: bool = True, check_errors: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    _expect_matrices(a, square=False)
    expect(pivot, "pivoting")
    factors, pivots, info = lu(a)
    _check(info, "torch.linalg.lu_factor_ex", check_errors)
    return factors, pivots, info


def _expect_pivots(factors: Tensor, pivots: Tensor) -> None:
    expect_alike(pivots)
    shape = (*factors.shape[:-2], min(factors.shape[-2:]))
    expect(pivots.dtype == torch.int32 and pivots.shape == shape, "int32 pivots for each matrix")


@kernel(aten.lu_unpack.default)
def lu_unpack(
    factors: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    _expect_matrices(factors, square=False)
    rows, steps = factors.shape[-2], min(factors.shape[-2:])
    p, lower, upper = (empty((0,), factors.dtype) for _ in range(3))
    if unpack_pivots:
        _expect_pivots(factors, pivots)
        p = empty((*factors.shape[:-1], rows), factors.dtype)
        order = permutation("lu_unpack", pivots, rows).unsqueeze(-2)
        row = coordinate(p.dim() - 2, p.dim())
        each(p.shape, "out = order == row;", out=write(p), order=order, row=row)
    if unpack_data:
        lower, upper = factors[..., :steps].tril(), factors[..., :steps, :].triu()
        lower.diagonal(0, -2, -1).fill_(1)
    return p, lower, upper


@kernel(aten.linalg_lu.default)
def lu_unpacked(a: Tensor, *, pivot: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    return lu_unpack(*lu_factor(a, pivot=pivot)[:2])


@kernel(aten.linalg_lu_solve.default)
def lu_solve(
    factors: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    batch = _batch(factors, b, left)
    _expect_pivots(factors, pivots)
    if not left:
        return lu_solve(factors, pivots, b.mT, adjoint=not adjoint).mT
    x = column_major(b, batch)
    if not x.numel():
        return x
    order = permutation("linalg.lu_solve", pivots, b.shape[-2]).unsqueeze(-2).expand(x.mT.shape)
    if adjoint:
        substitute(factors.mT, substitute(factors.mT, x, upper=False), upper=True, unit=True)
        return x.mT.gather(-1, order.argsort(dim=-1)).mT
    x = substitute(factors, x.mT.gather(-1, order).mT, upper=False, unit=True)
    return substitute(factors, x, upper=True)


@kernel(aten.linalg_inv_ex.default)
def inverse(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    _expect_matrices(a)
    factors, pivots, info = lu(a)
    _check(info, "linalg.inv_ex", check_errors)
    return lu_solve(factors, pivots, _identity(a)), info


@functools.cache
def _factors_the_transpose(op: Op) -> bool:
    """Whether the op saves, for a contiguous matrix, the factors of its transpose.

    Its derivative counts on that, and torch's releases differ, so the CPU is asked.
    """
    a = torch.tensor([[1.0, 1.0], [0.0, 1.0]], dtype=torch.float32, device="cpu")
    factors = op(a, a)[1] if op is aten._linalg_solve_ex.default else op(a)[-2]
    return bool(factors[0, 1] == 0)


def _saved_lu(op: Op, a: Tensor) -> tuple[Tensor, Tensor, Tensor, bool]:
    _expect_matrices(a)
    transposed = a.is_contiguous() and _factors_the_transpose(op)
    return *lu(a.mT if transposed else a), transposed


@kernel(aten._linalg_solve_ex.default)
def solve(
    a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False
) -> tuple[Tensor, ...]:
    vectors = b.dim() == 1 or b.shape == a.shape[:-1]
    expect(left or not vectors, "matrices to solve from the right")
    b = b.unsqueeze(-1) if vectors else b
    _batch(a, b, left)
    factors, pivots, info, transposed = _saved_lu(aten._linalg_solve_ex.default, a)
    _check(info, "torch.linalg.solve_ex", check_errors)
    x = lu_solve(factors, pivots, b, left=left, adjoint=transposed)
    return x.squeeze(-1) if vectors else x, factors, pivots, info


def _determinant(op: Op, a: Tensor) -> tuple[Any, ...]:
    """The determinant, its sign, the logarithm of its size, and then the factors and pivots."""
    factors, pivots, _, _ = _saved_lu(op, a)
    product, sign, logarithm = (empty(a.shape[:-2], a.dtype) for _ in range(3))
    each(
        a.shape[:-2],
        # The exponent is kept apart, so that only a result that is out of range overflows.
        """C mantissa = 1;
        int exponent = 0, more;
        for (int i = 0; i < size; i++) {
            const C term = frexp(factors_get(i * (size + 1)), &more);
            exponent += more;
            mantissa = frexp(mantissa * (pivots_get(i) == i + 1 ? term : -term), &more);
            exponent += more;
        }
        product = ldexp(mantissa, exponent);
        signum = (mantissa > 0) - (mantissa < 0);
        logarithm = log2(fabs(mantissa)) + exponent;
        logarithm *= log((C)2);""",
        compute=a.dtype,
        vectorize=False,
        product=write(product),
        signum=write(sign),
        logarithm=write(logarithm),
        factors=source(factors, factors.stride()[:-2]),
        pivots=source(pivots, pivots.stride()[:-1]),
        size=a.shape[-1],
    )
    return product, sign, logarithm, factors, pivots


@kernel(aten._linalg_det.default)
def det(a: Tensor) -> tuple[Tensor, ...]:
    product, _, _, factors, pivots = _determinant(aten._linalg_det.default, a)
    return product, factors, pivots


@kernel(aten._linalg_slogdet.default)
def slogdet(a: Tensor) -> tuple[Tensor, ...]:
    return _determinant(aten._linalg_slogdet.default, a)[1:]
