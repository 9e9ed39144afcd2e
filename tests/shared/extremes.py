"""Values that OpInfo's samples lack: large integers, infinities, and numbers that change."""

import pytest
import torch
from torch.nn import functional as F

import opshim
from opshim._torch.arguments import map_tensors

INF = float("inf")
INTEGERS = {
    "sub": lambda x, y: (x - y, 3 - x, -x, x.sub(y, alpha=3), x[1].clone().sub_(5)),
    "numbers": lambda x, y: (x + 3, x * 3, x.add(y, alpha=3), x.addcmul(y, y, value=3), x**3),
    "rounding": lambda x, y: (x.floor(), x.ceil(), x.round(), x.relu(), x.abs()),
    "division": lambda x, y: (x // y, x % y, x.div(y, rounding_mode="trunc"), x >> 1),
    "small quotients": lambda x, y: (y[1, :, None] // y[1], y[1, :, None] / y[1], y[1] % 3),
    "totals": lambda x, y: (x.sum(1), x.cumsum(1), x.prod(1), x @ y.t()),
    "casts": lambda x, y: (x.char(), x.short(), x.half(), (y.float() * 0.25).long()),
    "searches": lambda x, y: (x.nonzero(), x.unique(), x.clamp(min=2), x == x[0, 0].cpu()),
}
FLOATS = {
    "a causal mask": lambda x: (torch.full_like(x, -INF).triu(1), x.tril()),
    "one bound": lambda x: (x.clamp(min=2), x.clamp(max=2), x.clamp_min(2), x.clamp_max(2)),
    "paddings": lambda x: [F.pad(x, (1, 1), value=value) for value in (2.5, 0, -INF, 0)],
    "times True": lambda x: (x * True, x * torch.tensor(True)),
    "asinh": torch.asinh,
    "a power of zero": lambda x: x ** torch.zeros_like(x),
    "softplus": lambda x: torch.autograd.grad(F.softplus(x.requires_grad_()), x, x.sign()),
    "dilated pooling": lambda x: F.max_pool2d(x[None], 2, 1, dilation=2, return_indices=True),
    "remainder": lambda x: x[1] % 3,
    "a mean loss": lambda x: (F.mse_loss(x[1], -x[1]), F.smooth_l1_loss(x[1], -x[1])),
}


def check(device, cases, *operands, **tolerance):
    with opshim.patch(report=False, trace=False):
        found = {
            name: map_tensors(torch.Tensor.cpu, case(*(x.clone().to(device) for x in operands)))
            for name, case in cases.items()
        }
    expected = {name: case(*(x.clone() for x in operands)) for name, case in cases.items()}
    torch.testing.assert_close(found, expected, **tolerance)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8], ids=str)
def test_integers_keep_every_bit_and_wrap_around(device, dtype):
    most, sign = torch.iinfo(dtype).max, -1 if dtype.is_signed else 1
    large = {torch.int64: 2**40, torch.int32: 2**24}.get(dtype, 64)
    x = torch.tensor([[large + 1, sign * (large + 3), large, 0], [most, most - 1, 1, 7]])
    y = torch.tensor([[large, 3, large + 1, most], [1, sign * 2, 7, 5]])
    check(device, INTEGERS, x.to(dtype), y.to(dtype))


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.float16, 4e-3)])
def test_infinities_large_numbers_and_changing_numbers(device, dtype, bound):
    x = torch.tensor([[INF, -INF, -6e4, 100], [1, -2.5, 3.25, 8], [-1e3, 0.5, 30, -INF]])
    check(device, FLOATS, x.to(dtype), rtol=bound, atol=bound)


def test_bools_compare_and_reduce(device):
    cases = {
        "order": lambda x, y: (x > y, x >= y, x < y, x <= y, x.max(), x.min(), x.amax(0)),
        "a fraction": lambda x, y: (y.masked_fill(~y, 0.5), y.clone().fill_(-0.5)),
        "numbers": lambda x, y: (x & True, x ^ True, x ^ 3, x == y[1].cpu(), x.exp2(), x.log2()),
    }
    check(device, cases, torch.tensor([[False], [True]]), torch.tensor([False, True]))


def test_a_layer_norm_with_frozen_or_absent_parameters(device):
    def gradient(x, weight, bias):
        result = F.layer_norm(x.requires_grad_(), x.shape[1:], weight, bias)
        return torch.autograd.grad(result, x, x.detach() * x.detach())

    # Each has a shape of its own, since DirectML would reuse the first one's kernel.
    cases = {
        "frozen": lambda x, weight: gradient(x, weight, weight + 1),
        "no bias": lambda x, weight: gradient(x[:2].clone(), weight.requires_grad_(), None),
    }
    check(device, cases, torch.arange(15.0).view(3, 5) % 4, torch.arange(5.0), atol=1e-4, rtol=1e-4)
