"""Emulation predicts each shipped fault, and the patch routes around it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opshim
from opshim._torch.arguments import map_tensors
from tests.support import rows

X = torch.linspace(-2.5, 3, 12).view(3, 4)
LABELS = torch.tensor([1, 0, 3])


def gradient(d, function, x=X):
    leaf = x.clone().to(d).requires_grad_()
    return torch.autograd.grad(function(leaf).sum(), leaf)[0]


def written(d, write):
    target = X.clone().to(d)
    write(target)
    return target


def ones(d, *shape):
    return torch.ones(shape).to(d)


def inference(d):
    with torch.inference_mode():
        return F.linear(X.to(d), X.to(d))


FAULTS = {
    "directml": {
        "convolution_overrideable": lambda d: F.conv3d(
            ones(d, 1, 1, 3, 3, 3), ones(d, 1, 1, 2, 2, 2)
        ),
        "scatter": lambda d: F.one_hot(LABELS.to(d), 5),
        "sum": lambda d: LABELS.byte().to(d).sum(),
        "_unique2": lambda d: LABELS.to(d).unique(return_counts=True),
        "linear": inference,
        "nll_loss_backward": lambda d: gradient(
            d, lambda x: F.cross_entropy(x, LABELS.to(d), reduction="none")
        ),
        "mul": lambda d: written(d, lambda t: t.mul_((X > 0).to(d))),
    },
    "ocl": {
        "sum": lambda d: X.to(d).logsumexp(1),
        "native_batch_norm": lambda d: F.batch_norm(X.to(d), None, None, training=True),
        "fill_": lambda d: written(d, lambda t: t[:, 1].fill_(2)),
        "zero_": lambda d: written(d, lambda t: t[:, 1].zero_()),
        "div": lambda d: LABELS.to(d) / (LABELS + 1).to(d),
        "_softmax": lambda d: X.to(d).softmax(0),
        "nll_loss_forward": lambda d: F.cross_entropy(X.to(d), torch.tensor([1, -100, 0]).to(d)),
        "mul": lambda d: LABELS.to(d) * 0.5,
        "round": lambda d: X.to(d).round(),
        "_copy_from": lambda d: (X / 9).to(d).bool(),
    },
    "vulkan": {
        "lt": lambda d: written(d, lambda t: t.lt_(0)),
        "logical_and": lambda d: written(d, lambda t: t.logical_and_(X.relu().to(d))),
        "cat": lambda d: torch.cat([X.to(d)] * 2, out=torch.empty(0, device=d)),
        "exp": lambda d: X.double().to(d).exp(),
    },
    "webgpu": {
        "mm": lambda d: torch.mm(X.to(d), ones(d, 4, 2)),
        "linear": lambda d: F.linear(X[None].to(d), X.to(d)),
        "gelu": lambda d: F.gelu(X.to(d)),
        "copy_": lambda d: written(d, lambda t: t[:, 1].copy_(ones(d, 3))),
    },
    "mps": {
        "convolution_overrideable": lambda d: F.conv1d(ones(d, 1, 1, 70_000), ones(d, 1, 1, 3)),
        "addcdiv": lambda d: written(d, lambda t: t.t().addcdiv_(ones(d, 4, 3), ones(d, 4, 3))),
        "clamp": lambda d: written(d, lambda t: t[:, 2].clamp_(max=0)),
        "copy_": lambda d: written("cpu", lambda t: t[:, 2].copy_(X.to(d)[:, 0])),
    },
}


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize(("profile", "op"), [(p, op) for p in FAULTS for op in FAULTS[p]])
def test_a_shipped_fault(profile, op, trace):
    device, case = opshim.emulate(profile), FAULTS[profile][op]
    with opshim.patch(report=False, trace=trace) as session:
        result = map_tensors(torch.Tensor.cpu, case(device))
    torch.testing.assert_close(result, case("cpu"))
    found = rows(session.report, status="failed") + rows(session.report, status="wrong")
    assert any(row.op.startswith(f"aten::{op}") for row in found), session.report.ops


def test_calls_outside_a_rules_conditions_stay_native():
    device = opshim.emulate("ocl")
    with opshim.patch(report=False) as session:
        X.to(device).softmax(1) * 0.5
        F.cross_entropy(X.to(device), LABELS.to(device))
        nn.BatchNorm1d(4).to(device)(X.to(device))
    assert not rows(session.report, status="failed") + rows(session.report, status="wrong")
