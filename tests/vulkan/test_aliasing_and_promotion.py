"""Faults of torchvulkan 0.2.1 that show only with mixed dtypes, or when a result is written to."""

import pytest
import torch

import opshim

BYTE, HALF = torch.uint8, torch.float16


def on(d, values, dtype=None):
    return torch.tensor(values, dtype=dtype).to(d)


def after_zeroing_the_result(x, function):
    function(x).zero_()
    return x


def summed(d, function):
    flags = on(d, [True, False])
    return function(flags, on(d, [0, 0]), on(d, [True, True])).view(BYTE)


CASES = {
    "roll by nothing": lambda d: after_zeroing_the_result(on(d, [1.0, 2]), lambda x: x.roll(0, 0)),
    "roll all round": lambda d: after_zeroing_the_result(on(d, [1.0, 2]), lambda x: x.roll(-4)),
    "0-d mean": lambda d: after_zeroing_the_result(on(d, 3.0), torch.mean),
    "0-d mean of a dim": lambda d: after_zeroing_the_result(on(d, 3.0), lambda x: x.mean(0)),
    "bool plus a number": lambda d: on(d, [True, False]) + 1,
    "bool plus floats": lambda d: on(d, [True, False]) + on(d, [0.5, -2]),
    "addcmul": lambda d: torch.addcmul(on(d, [True, False]), on(d, [0.5, -2]), on(d, [3.0, 4])),
    "addcdiv": lambda d: torch.addcdiv(on(d, [True, False]), on(d, [0.5, -2]), on(d, [3.0, 4])),
    "clamp above": lambda d: on(d, [0, 3]).clamp(max=1.5),
    "clamp below": lambda d: on(d, [0, 3]).clamp(0.5, 2),
    "clamp_min": lambda d: on(d, [0, 3], BYTE).clamp_min(1.5),
    "clamp_max": lambda d: on(d, [True, False]).clamp_max(2),
    "index_put_": lambda d: summed(d, lambda x, at, y: x.index_put_((at,), y, accumulate=True)),
    "put_": lambda d: summed(d, lambda x, at, y: x.put_(at, y, accumulate=True)),
    "index_add": lambda d: summed(d, lambda x, at, y: x.index_add(0, at, y)),
    "scatter_add_": lambda d: summed(d, lambda x, at, y: x.scatter_add_(0, at, y)),
    "scatter": lambda d: summed(d, lambda x, at, y: x.scatter(0, at, y, reduce="add")),
    "scatter a number": lambda d: summed(d, lambda x, at, y: x.scatter(0, at, 1, reduce="add")),
    "scatter_reduce": lambda d: summed(d, lambda x, at, y: x.scatter_reduce(0, at, y, "sum")),
    "sum to bool": lambda d: torch.sum(on(d, [True, True]), 0, out=on(d, False)),
    "sum to int": lambda d: torch.sum(on(d, [1.5, 1.5]), 0, out=on(d, 0)),
    "prod to int": lambda d: torch.prod(on(d, [2.5, 2.5]), 0, out=on(d, 0)),
    "cumsum to int": lambda d: torch.cumsum(on(d, [1.5, 1.5]), 0, out=on(d, [0, 0])),
    "cumprod to int": lambda d: torch.cumprod(on(d, [2.5, 2.5]), 0, out=on(d, [0, 0])),
    "bytes times a CPU scalar": lambda d: on(d, 200, BYTE) * torch.tensor(3),
}
for name in (
    *("add", "sub", "rsub", "mul", "div", "floor_divide", "remainder", "fmod", "pow"),
    *("maximum", "minimum", "fmax", "fmin", "atan2", "xlogy"),
):
    function = getattr(torch, name)
    CASES[f"0-d {name}"] = lambda d, f=function: f(on(d, 5, HALF), torch.tensor(3.0))
    CASES[f"integer {name}"] = lambda d, f=function: f(on(d, [5]), torch.tensor(3, dtype=HALF))


def check(name, device):
    torch.testing.assert_close(CASES[name](device).cpu(), CASES[name]("cpu"))


@pytest.mark.parametrize("trace", [True, False])
def test_the_profile_cures_them(device, trace):
    with opshim.patch(report=False, trace=trace):
        for name in CASES:
            check(name, device)


@pytest.mark.parametrize("name", CASES)
def test_it_is_real(device, name):
    with pytest.raises((AssertionError, RuntimeError)):
        check(name, device)


def test_the_rules_leave_the_usual_calls_on_the_device(device):
    with opshim.patch(report=False) as session:
        x = on(device, [1, 2])
        (x.clamp(0, 1) * torch.tensor(0.5) + 1).roll(1).sum() / on(device, 2)
    assert [row.op for row in session.report.ops if row.route == "cpu"] == []
