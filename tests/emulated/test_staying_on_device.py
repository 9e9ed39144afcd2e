"""Training on DirectML's table, with the CPU forbidden."""

import copy

import pytest
import torch
from torch import nn

import opshim
from benchmarks import workloads
from opshim._torch.ops import lookup
from opshim.backends import live
from opshim.impls.decompositions.predict import stays_on_device
from tests.support import rows, train


def on_device_only():
    return opshim.patch(report=False, routes=("decomposition",))


@pytest.mark.parametrize("name", workloads.NAMES)
def test_a_workload_needs_no_round_trip(device, name):
    reference = workloads.make_step(name, "cpu", small=True)
    expected = [reference() for _ in range(2)]
    with on_device_only():
        step = workloads.make_step(name, device, small=True)
        losses = [step().cpu() for _ in range(2)]
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-5)


OPTIMIZERS = [
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
    ("SGD", {"momentum": 0.5, "dampening": 0.1, "maximize": True}),
    ("Adam", {"weight_decay": 0.01}),
    ("AdamW", {"amsgrad": True}),
    ("RMSprop", {"centered": True, "momentum": 0.9}),
]


@pytest.mark.parametrize(
    ("name", "options", "flavour"),
    [
        (name, options, flavour)
        for name, options in OPTIMIZERS
        for flavour in ("single", "foreach", "fused")
        if (name, flavour) != ("RMSprop", "fused")  # torch has no such optimizer.
    ],
)
def test_a_clipped_optimizer_step_needs_no_round_trip(device, name, options, flavour):
    start, x = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)), torch.randn(6, 4)
    choice = {"fused": True} if flavour == "fused" else {"foreach": flavour == "foreach"}

    def trained(where):
        model = copy.deepcopy(start).to(where)
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, **options, **choice)
        for _ in range(3):
            optimizer.zero_grad()
            model(x.to(where)).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=flavour != "single")
            nn.utils.clip_grad_value_(model.parameters(), 0.1, foreach=flavour != "single")
            optimizer.step()
        return [parameter.detach().cpu() for parameter in model.parameters()]

    with on_device_only():
        actual = trained(device)
    torch.testing.assert_close(actual, trained("cpu"))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.LSTM(4, 5, 2, bidirectional=True), (3, 2, 4)),
        (lambda: nn.LSTM(4, 5, bias=False), (3, 2, 4)),
        (lambda: nn.GRU(4, 5, 2, bidirectional=True), (3, 2, 4)),
        (lambda: nn.GRU(4, 5, bias=False), (3, 2, 4)),
        (lambda: nn.Conv3d(2, 4, 3, 2, 1, groups=2), (2, 2, 5, 6, 7)),
        (lambda: nn.ConvTranspose3d(2, 3, 3, 2, 1, 1), (2, 2, 3, 4, 3)),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2)), (2, 2, 5)),
    ],
)
def test_a_layer_that_directml_lacks_trains_on_the_device(device, layer, shape):
    model, x = layer(), torch.randn(shape)

    def loss_of(model, where):
        y = model(x.to(where))
        return (y[0] if isinstance(y, tuple) else y).square().mean()

    with on_device_only():
        actual = train(model, loss_of, device)
    torch.testing.assert_close(actual, train(model, loss_of, "cpu"))


@pytest.mark.parametrize(
    ("name", "without", "call"),
    [
        ("amin.out", [], lambda x: x.amin(0)),
        ("amin.out", ["amax.out"], lambda x: x.amin(0)),
        ("amin.out", ["amax.out", "max.dim_max"], lambda x: x.amin(0)),
        ("lerp.Scalar_out", [], lambda x: x.lerp(x, 0.5)),
        ("erfinv.out", [], torch.erfinv),
        ("erfinv.out", ["erfc.out"], torch.erfinv),
        ("_linalg_svd.U", [], torch.linalg.svdvals),
    ],
)
def test_the_prediction_is_the_route_that_is_taken(name, without, call):
    device = opshim.emulate("directml", without=without)
    predicted = stays_on_device(lookup(f"aten::{name}"), live.backend_of(device).is_missing)
    with opshim.patch(report=False) as session:
        call(torch.rand(3, 3).to(device))
    assert rows(session.report, op=f"aten::{name}", route="decomposition" if predicted else "cpu")
