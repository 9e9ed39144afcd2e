"""A built-in device type works as PrivateUse1 does. MPS and XPU take the same path as CUDA."""

import json

import pytest
import torch

import opshim
from opshim.conformance.results import Plan
from tests.shared.do_no_harm import check_no_harm
from tests.shared.fuzzing.processes import Worker
from tests.shared.fuzzing.quick import *  # noqa: F403
from tests.support import ROOT, require, run_python

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.fixture
def device():
    return torch.device("cuda")


@pytest.fixture
def run_worker():
    return Worker("run", "--backend", "cuda")


def test_nothing_that_passes_unpatched_fails_patched():
    require("expecttest")
    check_no_harm(Plan(device="cuda", slice=30, samples=2, largest=1000))


def test_audit_runs_on_cuda():
    script = ROOT / "examples" / "classifier.py"
    done = run_python("-m", "opshim", "audit", script, "--backend", "cuda", "--format", "json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["backend"]["name"], report["backend"]["emulated"]) == ("cuda", False)
    assert {(row["status"], row["route"]) for row in report["ops"]} == {("native", "native")}
    assert {p for row in report["ops"] for p in row["phases"]} == {
        "forward",
        "backward",
        "optimizer",
    }


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize("route", ["cpu", "decomposition"])
def test_force_diverts_a_cuda_op(route, trace):
    def step(device):
        x = torch.linspace(-3, 3, 12).to(device).requires_grad_()
        y = torch.nn.functional.softplus(x)
        y.square().sum().backward()
        assert y.device.type == x.grad.device.type == device
        return y.cpu(), x.grad.cpu()

    force = {"aten::softplus": route, "aten::softplus_backward": route}
    with opshim.patch(force=force, trace=trace, report=False) as session:
        torch.testing.assert_close(step("cuda"), step("cpu"))
    rows = [row for row in session.report.ops if "softplus" in row.op]
    assert [(row.route, row.calls) for row in rows] == [(route, 1)] * 2
    assert all((row.bytes_copied > 0) == (route == "cpu") for row in rows)

    with opshim.patch(report=False) as session:
        torch.testing.assert_close(step("cuda"), step("cpu"))
    assert not session.report.gaps
