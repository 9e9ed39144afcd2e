"""What DirectML does with the dtypes and ranks that it aborts on."""

# ruff: noqa: F811 (a fixture is imported, then named as an argument)

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import empty, empty_like, empty_strided, mul, nn

import opshim
from tests.shared.training_loop import close, patched, reloaded  # noqa: F401
from tests.support import rows

UNHELD = [torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64, torch.complex128]
UNHELD += [torch.uint16, torch.uint32, torch.uint64]

#: Ways to ask for a dtype. The bare names are torch's own functions, held from before the patch.
DOORS = {
    "move": lambda x, t: x.cpu().to(t).to(x.device),
    "move and cast": lambda x, t: x.cpu().to(x.device, t),
    "cast": lambda x, t: x.to(t),
    "tensor": lambda x, t: torch.tensor([1, 2], dtype=t, device=x.device),
    "ones": lambda x, t: torch.ones(2, dtype=t, device=x.device),
    "full": lambda x, t: torch.full((2,), 3, dtype=t, device=x.device),
    "zeros like": lambda x, t: torch.zeros_like(x, dtype=t),
    "ones like": lambda x, t: torch.ones_like(x.cpu().to(t), device=x.device),
    "new ones": lambda x, t: x.new_ones(2, dtype=t),
    "new empty": lambda x, t: x.new_empty(4, dtype=t).copy_(x),
    "new tensor": lambda x, t: x.new_tensor([1, 2], dtype=t),
    "empty": lambda x, t: empty(4, dtype=t, device=x.device).copy_(x),
    "empty strided": lambda x, t: empty_strided((4,), (1,), dtype=t, device=x.device).copy_(x),
    "empty like": lambda x, t: empty_like(x, dtype=t).copy_(x),
    "empty like a host": lambda x, t: empty_like(x.cpu().to(t), device=x.device).copy_(x),
    "copy in": lambda x, t: torch.zeros_like(x).copy_(x.cpu().to(t)),
    "view": lambda x, t: x.cpu().to(t).view(torch.uint8).to(x.device).view(t),
    "load": lambda x, t: reloaded(x.cpu().to(t), map_location=x.device, weights_only=False),
    "buffer": lambda x, t: holding(x.cpu().to(t)).to(x.device).held,
    "scalar": lambda x, t: x * torch.tensor(2).to(t),
}


def holding(tensor):
    module = nn.Module()
    module.register_buffer("held", tensor)
    return module


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("door", DOORS)
def test_every_way_to_a_dtype_gives_the_cpus_values(device, patched, door):
    x = torch.tensor([1.0, 2.0, 3.0, 4.0])
    for dtype in (torch.bfloat16, *UNHELD):
        try:
            expected = DOORS[door](x, dtype)
        except (RuntimeError, KeyError):
            assert torch.__version__ < "2.5"  # It cannot fill float8, or save uint16.
            continue
        got = DOORS[door](x.to(device), dtype)
        assert got.tolist() == expected.tolist(), dtype
        if expected.dtype is torch.bfloat16:
            assert (got.device, got.dtype) == (device, torch.float32)
        else:
            assert got.dtype == expected.dtype


COMPLEX = {
    "mul": lambda x: mul(x, 1j),
    "method": lambda x: x.add(2j, alpha=2),
    "div": lambda x: torch.div(x, torch.tensor(1 + 1j)),
    "reflected": lambda x: (1j - x) * (2j / x) + 1j**x,
    "pow": lambda x: torch.pow(x, 1j) + torch.pow(2j, x),
    "where": lambda x: torch.where(x > 1, x, 1j),
}


@pytest.mark.parametrize("name", COMPLEX)
def test_promotion_to_complex(device, patched, name):
    def run(where):
        x = torch.tensor([0.5, 1.5, 2.5], device=where, requires_grad=True)
        result = COMPLEX[name](x)
        (result + 1).abs().sum().backward()
        return result, x.grad

    for got, expected in zip(run(device), run("cpu"), strict=True):
        close(got, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_scalar_on_the_cpu(device, patched, dtype):
    def run(where):
        x, scalar = torch.tensor([1.0, 6.0], device=where), torch.tensor(2.0, dtype=dtype)
        weight = x.clone().requires_grad_()
        (weight * scalar / scalar).sum().backward()
        results = [x + scalar, scalar - x, x // scalar, x.clone().mul_(scalar), weight.grad]
        return [*results, x.half() * scalar, *torch._foreach_mul([x], scalar)]

    for got, expected in zip(run(device), run("cpu"), strict=True):
        assert got.device == device
        close(got, expected)
    product = torch.arange(2, device=device) * torch.tensor(2.0, dtype=dtype)
    assert product.dtype == (torch.float32 if dtype is torch.bfloat16 else dtype)


RANKS = {
    "view": lambda x: x.view([2] * 12),
    "reshape": lambda x: x.view(64, 64).t().reshape([2] * 12),
    "reshape a view": lambda x: x.reshape([2] * 12),
    "unflatten": lambda x: x.unflatten(0, [2] * 12),
    "expand": lambda x: x[:2].expand([2] * 12),
    "strides": lambda x: x[5:].as_strided([2] * 12, list(range(12))),
    "unsqueeze": lambda x: x.view([2] * 7 + [32]).unsqueeze(0).unsqueeze(0).unsqueeze(0),
    "new axes": lambda x: x[(None,) * 11],
    "repeat": lambda x: x[:2].repeat([1] * 11 + [2]),
    "stack": lambda x: torch.stack([x.view([2] * 7 + [32])] * 2),
    "index": lambda x: x.view([4] * 6)[torch.ones([1] * 7, dtype=torch.int64).to(x.device)],
    "factory": lambda x: x.new_ones([1] * 12) * empty([1] * 12, device=x.device).fill_(2) * x,
}


@pytest.mark.parametrize("name", RANKS)
def test_every_way_to_a_high_rank(device, patched, name):
    def run(where):
        x = torch.linspace(0, 1, 4096).to(where).requires_grad_()
        result = RANKS[name](x)
        result.flatten().square().sum().backward()
        return result, x.grad

    for got, expected in zip(run(device), run("cpu"), strict=True):
        close(got, expected)


def test_a_high_rank_view_writes_through(device, patched):
    x = torch.zeros(4096, device=device)
    x.view([2] * 12)[1].add_(1)
    assert x.tolist() == [0] * 2048 + [1] * 2048


@pytest.mark.parametrize("value", [1.5, 2, True])
def test_full_has_the_cpus_dtype(device, patched, value):
    made = torch.full((2,), value, device=device)
    assert made.device == device
    close(made, torch.full((2,), value))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
def test_subtracting_from_a_number_needs_no_float64(device, patched, dtype):
    x = torch.arange(4).to(dtype)
    close(1.5 - x.to(device), 1.5 - x)
    close(torch.rsub(x.to(device), 0.5, alpha=2), torch.rsub(x, 0.5, alpha=2))
    assert not any("float64" in row.reason for row in patched.report.ops)


def language_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.Linear(4, 5))
    model[2].weight = model[0].weight
    return model.bfloat16()


@pytest.mark.parametrize(
    "move",
    [
        lambda model, device: model.to(device),
        lambda model, device: model.float().to(device).bfloat16(),
        lambda model, device: model.float().to(device, torch.bfloat16),
    ],
)
def test_a_bfloat16_model_trains_on_the_device_in_float32(device, patched, move):
    def run(model, place):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        tokens = torch.tensor([0, 3, 1]).to(place(model)[0].weight.device)
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(model(tokens), tokens.flip(0)).backward()
            optimizer.step()
        return model

    model = run(language_model(), lambda model: move(model, device))
    expected = run(language_model(), nn.Module.float)
    assert model[2].weight is model[0].weight
    for got, wanted in zip(model.parameters(), expected.parameters(), strict=True):
        assert got.device == device
        close(got, wanted)
        close(got.grad, wanted.grad)
    assert any("bfloat16 ran in float32" in note for note in patched.report.notes)
    assert not any("cannot hold" in row.reason for row in patched.report.ops)


def test_a_bfloat16_checkpoint_makes_the_round_trip(device, patched):
    saved = language_model().state_dict()
    for assign in (False, True):
        model = language_model().apply(lambda m: getattr(m, "reset_parameters", bool)()).to(device)
        model.load_state_dict(
            reloaded(saved, map_location=device if assign else "cpu"), assign=assign
        )
        assert {(p.device, p.dtype) for p in model.parameters()} == {(device, torch.float32)}
        back = reloaded(model.state_dict(), map_location="cpu")
        torch.testing.assert_close(
            {k: v.bfloat16() for k, v in back.items()}, saved, rtol=0, atol=0
        )
    torch.testing.assert_close(model.to("cpu", torch.bfloat16).state_dict(), saved, rtol=0, atol=0)


def test_a_bfloat16_leaf_on_the_cpu_gets_its_gradient(device, patched):
    leaf = torch.tensor([1.0, 2.0], dtype=torch.bfloat16, requires_grad=True)
    leaf.to(device).square().sum(dtype=torch.bfloat16).backward()
    close(leaf.grad, 2 * leaf)


def test_bfloat16_as_the_default_dtype(device, patched):
    torch.set_default_dtype(torch.bfloat16)
    try:
        made = [f(2, device=device) for f in (empty, torch.ones, torch.randn)]
        made += [torch.full((2,), 1.5, device=device), torch.arange(2.0, device=device)]
        made += [nn.Linear(2, 2, device=device).weight, torch.tensor([1.5], device=device)]
        counts = [torch.arange(2, device=device), torch.randperm(2, device=device)]
        made += [counts[0] / 2]
    finally:
        torch.set_default_dtype(torch.float32)
    assert {(t.device, t.dtype) for t in made} == {(device, torch.float32)}
    assert {t.dtype for t in counts} == {torch.int64} and made[-1].tolist() == [0, 0.5]


def test_a_bfloat16_autocast_region_runs_in_float32(device, patched):
    layer, x = nn.Linear(4, 2), torch.randn(3, 4)
    expected = layer(x)
    (gradient,) = torch.autograd.grad(expected.sum(), layer.weight)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        region = torch.autocast(device.type, dtype=torch.bfloat16)
    with region:
        got = layer.to(device)(x.to(device))
    got.sum().backward()
    close(got, expected)
    close(layer.weight.grad, gradient)
    assert any("bfloat16 ran in float32" in note for note in patched.report.notes)


def test_lowering_is_no_finding(device):
    with opshim.patch(report=False, verify=True) as session:
        x = torch.randn(4).to(device)
        for door in DOORS.values():
            door(x, torch.bfloat16)
        x.softmax(0, dtype=torch.bfloat16).sum(dtype=torch.bfloat16)
    assert [(row.op, row.reason) for row in rows(session.report, status="wrong")] == []
