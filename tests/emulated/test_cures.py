"""DirectML's faults that are cured on the device: by a simpler call, a repair or simpler copies."""

import math

import pytest
import torch
from torch.nn import functional as F

import opshim
from opshim._torch.arguments import map_tensors
from tests.support import rows

both = pytest.mark.parametrize("trace", [True, False], ids=["traced", "untraced"])
X = torch.linspace(-2.5, 3, 12).view(3, 4)
DEEP = torch.linspace(-3, 3, 96).view(2, 3, 2, 2, 2, 2)
WIDE = torch.tensor([2**40 + 1, -(2**33) - 5, 7])
HALVES = torch.tensor([1.0007, -1.0007, 2049.0, 2051.0, 65519.0, 65520.0, 4e-8, 6.1e-5, math.inf])

# Each has the op whose rule it meets. `to` moves a tensor to the device.
CASES = {
    "float times bool": ("mul", lambda to: to(X) * to(X > 0)),
    "an integer plus a fraction": ("add", lambda to: to(X.long()) + 0.5),
    "a wide integer times a number": ("mul", lambda to: to(WIDE) * 3),
    "a comparison of two dtypes": ("lt", lambda to: to(X.long()) < to(X)),
    "a deep sum of two": ("add", lambda to: to(DEEP) + to(DEEP[0, 0])),
    "a deep reduction": ("sum", lambda to: to(DEEP).sum((1, -1), keepdim=True)),
    "a deep argmax": ("argmax", lambda to: to(DEEP).argmax(1)),
    "a deep maximum": ("max", lambda to: to(DEEP).max()),
    "a deep cumsum": ("cumsum", lambda to: to(DEEP).cumsum(-2)),
    "a deep cat": ("cat", lambda to: torch.cat([to(DEEP), to(DEEP[:, :1].clone())], 1)),
    "a negative dimension": ("gather", lambda to: to(X).gather(-1, to(X.abs().long()))),
    "an empty sum": ("sum", lambda to: to(X[:0]).sum(0)),
    "powers of zero": (
        "pow",
        lambda to: to(torch.tensor([[0.0], [-0.0]])) ** to(torch.tensor([-1.0, 0, 2])),
    ),
    "pooled indices": (
        "max_pool2d",
        lambda to: F.max_pool2d(to(DEEP.view(2, 3, 4, 4)), 2, return_indices=True),
    ),
    "pooling without a batch": (
        "max_pool2d",
        lambda to: F.max_pool2d(to(DEEP.view(6, 4, 4)), 2, return_indices=True),
    ),
    "a wide copy": ("copy_", lambda to: to(WIDE * 0).copy_(to(WIDE))),
    "a copy to half": ("copy_", lambda to: to(HALVES).half()),
    "a copy to bool": ("copy_", lambda to: to(X.relu() / 9).bool()),
    "a copy from bool": ("copy_", lambda to: to(X > 0).float()),
    "a deep strided copy": ("copy_", lambda to: to(DEEP).permute(5, 3, 1, 4, 2, 0).contiguous()),
}


@both
@pytest.mark.parametrize("name", CASES)
def test_a_fault_is_cured_without_the_cpu(device, name, trace):
    op, case = CASES[name]
    with opshim.patch(report=False, trace=trace, routes=("decomposition",)) as session:
        result = map_tensors(torch.Tensor.cpu, case(lambda x: x.to(device)))
    torch.testing.assert_close(result, case(torch.clone))
    assert any(row.op.startswith(f"aten::{op}") for row in session.report.gaps), session.report.ops


def test_rounding_to_half_leaves_the_cast_nothing_to_round():
    from opshim.impls.copies import _rounded_to_half

    x = torch.cat([HALVES, torch.randn(2000) * torch.logspace(-9, 5, 2000)])
    torch.testing.assert_close(_rounded_to_half(x), x.half().float(), rtol=0, atol=0)


@both
def test_a_kernel_that_falls_back_to_the_cpu_is_reported_as_missing(device, trace):
    mask = (X > 0).to(device)
    assert mask.any(0).tolist() == (X > 0).any(0).tolist()
    with opshim.patch(report=False, trace=trace) as session:
        assert mask.any(0).tolist() == (X > 0).any(0).tolist()
    (row,) = rows(session.report, status="missing", op="aten::any.out")
    assert row.op in session.report.to_json()
