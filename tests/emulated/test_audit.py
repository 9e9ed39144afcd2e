"""`opshim.audit()`."""

import copy
import threading

import pytest
import torch
from torch import nn

import opshim


def phases(report):
    return {row.op: row.phases for row in report.gaps}


def test_gaps_are_named_in_each_phase():
    gaps = ["aten::sigmoid.out", "aten::sigmoid_backward.grad_input", "aten::addcdiv.out"]
    device = opshim.emulate("ocl", without=[gap.partition(".")[0] for gap in gaps])
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Sigmoid())
    found = phases(opshim.audit(model, torch.randn(2, 3), device=device))
    assert [found[op] for op in gaps] == [["forward"], ["backward"], ["optimizer"]]


def test_the_model_the_input_and_the_random_state_are_untouched(device):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())
    x = torch.randn(5, 3)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    report = opshim.audit(model, x, device=device, steps=2)
    torch.testing.assert_close(
        (model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0
    )
    assert report.error is None and all(p.grad is None for p in model.parameters())


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.lock = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), None

    def forward(self, a, b):
        return {"logits": self.layer(a), "both": [self.layer(b)], "label": "text"}


@pytest.mark.parametrize("spread", [tuple, list, lambda v: dict(zip("ab", v, strict=True))])
def test_inputs_are_spread_and_every_output_gets_a_gradient(device, spread):
    model = Pair()
    model.lock = threading.Lock()
    with torch.no_grad():
        report = opshim.audit(model, spread([torch.ones(1, 2)] * 2), device=device)
    assert {p for row in report.ops for p in row.phases} == {"forward", "backward", "optimizer"}


def test_a_model_that_is_on_the_device_already(device):
    with opshim.patch(report=False):
        model = nn.LSTM(2, 3).to(device)
    report = opshim.audit(model, torch.ones(4, 1, 2, device=device), device=device)
    assert phases(report)["aten::_thnn_fused_lstm_cell"] == ["forward"]


@pytest.mark.parametrize(
    "a, b", [((2, 3, 4), (4, 5)), ((4,), (2, 4, 5)), ((3, 4), (4,)), ((4,), (4,))]
)
def test_a_backend_with_its_own_linear_and_matmul_gets_their_backward(a, b):
    def gradients(device):
        x, y, weight, bias = leaves = [t.to(device).requires_grad_() for t in copy.deepcopy(values)]
        loss = (x @ y).square().sum() + nn.functional.linear(x, weight, bias).square().sum()
        return [gradient.cpu() for gradient in torch.autograd.grad(loss, leaves)]

    values = [torch.randn(shape) for shape in (a, b, (6, 4), (6,))]
    device = opshim.emulate("webgpu")
    with opshim.patch(report=False):
        torch.testing.assert_close(gradients(device), gradients("cpu"), rtol=1e-4, atol=1e-4)


def test_an_unserved_gap_is_reported_not_raised():
    device = opshim.emulate("bare")
    report = opshim.audit(nn.Linear(2, 2), torch.ones(1, 2), device, routes=("decomposition",))
    assert report.unserved and report.unserved[0].op in report.error


def test_the_models_own_error_is_raised(device):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        opshim.audit(nn.Linear(2, 2), torch.ones(1, 3), device=device)


@pytest.mark.parametrize(
    "change, cause",
    [({"model": torch.relu}, "nn.Module"), ({"steps": 0}, "steps"), ({"device": "cpu"}, "no gaps")],
)
def test_bad_arguments_name_their_cause(device, change, cause):
    arguments = {"model": nn.ReLU(), "example_input": torch.ones(1), "device": device} | change
    with pytest.raises(opshim.InputError, match=cause):
        opshim.audit(**arguments)
