"""Cholesky, LU, triangular solves and what is built on them, on the OpenCL device."""

import pytest
import torch
from torch import linalg

from tests.opencl.parity import as_on_a_gpu, cases, check, normal


def regular(*batch, size):
    """Well conditioned, with large entries where only pivoting brings them to the diagonal."""
    return lambda: (torch.randn(*batch, size, size) / size + torch.eye(size))[
        ..., torch.randperm(size), :
    ]


def triangular(a, b):
    a = a / 8 + torch.eye(a.shape[-1], device=a.device)
    return [
        linalg.solve_triangular(a, b, upper=True),
        linalg.solve_triangular(a, b.mT, upper=False, left=False, unitriangular=True),
        torch.triangular_solve(b, a, transpose=True)[0],
    ]


def by_cholesky(a, b):
    lower, upper = linalg.cholesky(a @ a.mT), linalg.cholesky(a @ a.mT, upper=True)
    return [lower, upper, torch.cholesky_solve(b, lower), torch.cholesky_inverse(upper, True)]


def by_lu(a, b):
    factors = linalg.lu_factor(a)
    return [
        *factors,
        linalg.lu_solve(*factors, b, adjoint=True),
        linalg.solve(a, b),
        linalg.solve(a.mT, b.mT, left=False),
        linalg.solve(a, a[..., 0]),
        linalg.inv(a),
        linalg.det(a),
        *linalg.slogdet(a.mT),
    ]


@pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")
@cases(
    triangular=(triangular, normal(2, 1, 5, 5), normal(3, 5, 2)),
    triangular_in_blocks=(triangular, normal(70, 70), normal(2, 70, 3)),
    cholesky=(by_cholesky, regular(2, size=5), normal(5, 3)),
    cholesky_in_blocks=(by_cholesky, regular(2, size=70), normal(70, 3)),
    lu=(by_lu, regular(2, size=5), normal(5, 3)),
    lu_in_blocks=(by_lu, regular(2, size=70), normal(70, 3)),
    oblong=(lambda a: [*linalg.lu(a[:, :40]), *linalg.lu(a[:, :40].mT)], regular(size=50)),
    empty=(lambda a: [linalg.inv(a), linalg.det(a), linalg.cholesky(a)], normal(2, 0, 0)),
)
def test_values_and_gradients(device, case):
    check(device, *case)


def test_a_work_group_shares_a_matrix(device):
    def factors(a):
        return [
            *linalg.lu_factor(a),
            linalg.cholesky_ex(a[:, :32, :32] + 20 * a.new_ones(32).diag())[0],
        ]

    with as_on_a_gpu():
        check(device, factors, normal(2, 100, 32), grad=False)


FAILING = {
    "inv": linalg.inv,
    "inv_ex": lambda a: linalg.inv_ex(a, check_errors=True),
    "solve": lambda a: linalg.solve(a, a),
    "solve_ex": lambda a: linalg.solve_ex(a, a, check_errors=True),
    "lu_factor": linalg.lu_factor,
    "lu_factor_ex": lambda a: linalg.lu_factor_ex(a, check_errors=True),
    "cholesky": linalg.cholesky,
    "cholesky_ex": lambda a: linalg.cholesky_ex(a, check_errors=True),
    "cholesky_inverse": torch.cholesky_inverse,
}


@pytest.mark.parametrize("name", FAILING)
def test_singular_input_raises_the_error_of_the_cpu(device, name):
    good = torch.eye(40).repeat(2, 1, 1)
    bad = good.clone()
    bad[1, 35, 35] = bad[1, 38, 38] = 0
    for _ in range(3):  # a recorded plan must not skip the check
        FAILING[name](good.to(device))
    for a in (bad, bad[1]):
        with pytest.raises(RuntimeError) as expected:
            FAILING[name](a)
        with pytest.raises(expected.type) as actual:
            FAILING[name](a.to(device))
        assert str(actual.value) == str(expected.value)


def test_determinants_of_singular_and_huge_matrices(device):
    def matrices():
        return torch.stack([torch.ones(3, 3), torch.eye(3) * -1e30, torch.eye(3).flip(0)])

    check(device, lambda a: [a.det(), *a.slogdet(), linalg.inv_ex(a)[1]], matrices, grad=False)


def test_a_pivot_out_of_range_raises(device):
    a, pivots = torch.eye(2).to(device), torch.tensor([1, 3], dtype=torch.int32).to(device)
    with pytest.raises(RuntimeError, match="each pivot must be between 1 and"):
        linalg.lu_solve(a, pivots, a).cpu()
