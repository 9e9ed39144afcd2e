import pytest
import torch
import torch.nn.functional as F
import torch_directml

import opshim
from tests.shared.dtypes import *  # noqa: F403
from tests.support import rows

HAS_FLOAT64 = torch_directml.has_float64_support(0)

#: Unpatched, an adapter that has float64 keeps every bit in these.
EXACT = {
    "move": lambda x: x,
    "view": lambda x: x.t()[1:],
    "cat": lambda x: torch.cat([x, x]).flip(0),
    "cast": lambda x: x.float().double(),
    "fill": lambda x: torch.full((2,), 0.1, dtype=x.dtype, device=x.device),
}
#: It rounds these to float32, or raises.
ROUNDED = {
    "add": lambda x: x + x * 0.1,
    "clone": lambda x: x.clone(),
    "strided copy": lambda x: x.t().contiguous(),
    "strided write": lambda x: torch.zeros_like(x).t().copy_(x.cpu()),
    "in place": lambda x: x.clone()[:, 1].mul_(0.1),
    "write beside a view": lambda x: write_beside_a_view(x.clone()),
    "write in a transpose": lambda x: write_beside_a_view(x.t().clone().t()),
    "factory in place": lambda x: torch.zeros(2, dtype=x.dtype, device=x.device).add_(0.1),
    "integers": lambda x: torch.tensor([2**40 + 1]).to(x.device).double().long().double(),
    "product": lambda x: F.linear(x, x, x[0]),
    "reduction": lambda x: x.max() + x.sum(0) + x.float().sum(dtype=x.dtype),
    "softmax": lambda x: x.sqrt().softmax(1),
    "comparison": lambda x: x == x + 1e-12,
    "factory": lambda x: torch.arange(0, 1, 0.1, dtype=x.dtype, device=x.device),
    "gradient": lambda x: torch.autograd.grad(x.requires_grad_()[1:].exp().mean(), x)[0],
}


def write_beside_a_view(x):
    later = x[1:]
    x[0].mul_(0.1)
    x.view(-1)[:6].fill_(0.3)
    return torch.cat([x, later])


@pytest.mark.parametrize("name", EXACT | ROUNDED)
def test_float64_is_exact_and_lives_on_an_adapter_that_has_it(device, patched, name):
    x, program = torch.rand(4, 4, dtype=torch.float64), (EXACT | ROUNDED)[name]
    got, expected = program(x.to(device)), program(x)
    torch.testing.assert_close(got.cpu(), expected, rtol=1e-13, atol=0)
    if HAS_FLOAT64:
        assert got.device == device
        assert name in ROUNDED or not rows(patched.report, route="cpu")


def test_float64_does_not_move_float32_off_the_device(device, patched):
    x = torch.rand(4, 4).to(device)
    torch.ones(1, dtype=torch.float64).to(device)
    before = len(rows(patched.report, route="cpu"))
    assert (torch.where(x > 0.5, x * 0.1, x) @ (1.5 - x)).clone().device == device
    assert len(rows(patched.report, route="cpu")) == before


@pytest.mark.parametrize("trace", [True, False])
def test_downcast_holds_on_any_adapter(device, trace):
    with opshim.patch(report=False, trace=trace, float64="downcast") as session:
        x = torch.ones(2, dtype=torch.float64).to(device) * 2
    assert (x.device, x.dtype) == (device, torch.float32)
    assert not rows(session.report, route="cpu")
