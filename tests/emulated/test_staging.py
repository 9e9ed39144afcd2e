"""Staging through OpenCL, for a backend whose memory it cannot reach."""

import pytest
import torch
from torch.nn import functional as F

import opshim
from opshim.impls.opencl.interop import staging
from tests.support import rows

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("opencl_runtime")


def test_a_forced_op_is_staged_and_its_copies_are_reported(device):
    host = torch.randn(5, 7)
    with opshim.patch(report=False, force={"aten::erfinv": "opencl"}) as session:
        result = (host.tanh().to(device).t()).erfinv()
    torch.testing.assert_close(result.cpu(), host.tanh().t().erfinv())
    (row,) = rows(session.report, route="opencl")
    assert row.bytes_copied == 4 * host.nbytes


def test_writes_reach_views_and_resize_outs(device):
    host = torch.rand(4, 6)
    with opshim.patch(report=False, force={"aten::erfinv": "opencl", "aten::erfinv_": "opencl"}):
        x, out = host.to(device), torch.empty(0, device=device)
        assert torch.erfinv(x, out=out) is out
        x[:, ::2].erfinv_()
    torch.testing.assert_close(out.cpu(), host.erfinv())
    host[:, ::2].erfinv_()
    torch.testing.assert_close(x.cpu(), host)


def test_a_bad_index_raises_at_once(device):
    x, index = torch.ones(3).to(device), torch.tensor([5]).to(device)
    patch = opshim.patch(report=False, force={"aten::index_select": "opencl"})
    with patch, pytest.raises(IndexError):
        x.index_select(0, index)


def test_only_large_products_repay_the_copies():
    def repays(op, *shapes, rest=()):
        return staging.repays(op, (*(torch.empty(s, device="meta") for s in shapes), *rest), {})

    assert repays(aten.mm.default, (2048, 2048), (2048, 2048))
    assert not repays(aten.mm.default, (256, 256), (256, 256))
    assert not repays(aten.mm.default, (1, 50_000), (50_000, 50_000))
    rest = (None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)
    assert repays(aten.convolution.default, (32, 128, 56, 56), (128, 128, 3, 3), rest=rest)
    assert not repays(aten.convolution.default, (32, 3, 224, 224), (8, 3, 1, 1), rest=rest)


@pytest.mark.parametrize("large", [False, True])
def test_a_missing_convolution_is_staged_if_large(monkeypatch, large):
    device = opshim.emulate("bare")
    monkeypatch.setenv("PYOPENCL_CTX", "0")  # without a choice, a CPU device is never worth it
    if large:
        monkeypatch.setattr(staging, "_FEWEST_MULTIPLICATIONS", 0)
        monkeypatch.setattr(staging, "_MULTIPLICATIONS_PER_BYTE", 0)

    def run(where, seed):
        torch.manual_seed(seed)
        inputs = [
            torch.randn(s).to(where).requires_grad_() for s in ((2, 3, 6, 6), (4, 3, 3, 3), 4)
        ]
        y = F.conv2d(*inputs, padding=1)
        return [t.cpu() for t in (y, *torch.autograd.grad(y, inputs, y.detach()))]

    with opshim.patch(report=False) as session:
        results = [run(device, seed) for seed in range(4)]  # the last ones are replayed
    torch.testing.assert_close(results, [run("cpu", s) for s in range(4)], rtol=1e-4, atol=1e-4)
    routes = {row.route for row in session.report.gaps if "convolution" in row.op}
    assert routes == {"opencl" if large else "cpu"}
