"""A seeded slice of OpInfo. docs/conformance.md has the command that runs it all."""

import pytest
import torch

import opshim
from opshim.conformance import reasons, samples
from opshim.conformance.checker import Checker
from opshim.conformance.results import Plan
from tests.support import require


def outcomes_of(plan):
    require("expecttest")
    device = opshim.emulate(plan.emulate)
    with opshim.patch(report=False) as session:
        checker = Checker(plan, device, session)
        return [checker.check(*each) for each in samples.select(plan)]


@pytest.mark.parametrize(
    ("profile", "dtypes"),
    [
        ("bare", ["float32", "bfloat16"]),
        ("directml", ["float32"]),
        ("directml", ["float16", "int64", "bool", "complex64"]),
    ],
)
def test_a_slice_matches_the_cpu(profile, dtypes):
    plan = Plan(emulate=profile, dtypes=dtypes, slice=50, samples=2, largest=1000)
    outcomes = outcomes_of(plan)
    unexplained = [o for o in outcomes if o.bad and not reasons.explain(o, plan)]
    assert not unexplained, "\n".join(f"{o.key}: {o.failures[0]}" for o in unexplained)
    assert sum(o.status == "passed" for o in outcomes) >= 40


def test_routes_are_told_apart_for_each_entry():
    plan = Plan(emulate="directml", patterns=["amin", "linalg.svdvals", "sin"], samples=1)
    amin, svdvals, sin = outcomes_of(plan)
    assert "aten::amin.out" in amin.routes["decomposition"] and not amin.round_trips
    assert "aten::_linalg_svd.U" in svdvals.round_trips
    assert sin.routes == {}


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x * 1.001,
        lambda x: x.cpu().erfinv().to(x.device).unsqueeze(0),
        lambda x: x.copy_(x.cpu().erfinv()).clone(),
    ],
    ids=["values", "shape", "changes its input"],
)
def test_a_wrong_kernel_is_caught(monkeypatch, wrong):
    monkeypatch.setattr("opshim.impls.custom._functions", {})
    opshim.register("aten::erfinv")(wrong)
    (outcome,) = outcomes_of(Plan(emulate="bare", patterns=["erfinv"], forms=["value"]))
    assert outcome.status == "failed"


def test_a_write_through_a_negative_view_is_kept_outside_a_patch(device):
    x = torch.zeros(2).to(device)
    torch.ops.aten._neg_view(x).copy_(torch.ones(2))
    assert x.cpu().tolist() == [-1, -1]
