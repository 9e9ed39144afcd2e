"""What the tests of verify=True share between devices."""

import re

import torch
from torch.nn import functional as F

import opshim
from benchmarks import workloads
from opshim.backends import live
from opshim.routing.verify.circumstances import driver_of
from tests.support import rows


def alarms(report, device):
    """What the checks found wrong. A shipped rule diverts its calls before any check."""
    profile = live.backend_of(device).profile
    known = {fault.reason for fault in profile.faults} if profile else set()
    return [(row.op, row.reason) for row in rows(report, status="wrong") if row.reason not in known]


def assert_trains_without_alarm(name, device):
    on_cpu = workloads.make_step(name, "cpu", small=True)
    expected = [on_cpu(), on_cpu()]
    with opshim.patch(report=False, verify=True) as session:
        step = workloads.make_step(name, device, small=True)
        losses = [step().cpu(), step().cpu()]
    report = session.report
    assert alarms(report, device) == []
    assert [note for note in report.notes if "not verified" in note] == []
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-4)


def assert_open_results_raise_no_alarm(device):
    with opshim.patch(report=False, verify=True) as session:
        _call_open_cases(device)
    assert alarms(session.report, device) == []


def _call_open_cases(device):
    """Calls whose results are random, uninitialised or one of several right answers."""
    ties = torch.randint(3, (6, 40)).float().to(device)
    square = torch.randn(5, 5).to(device)
    for call in (
        lambda: torch.empty(9, device=device).clone(),
        lambda: torch.empty_like(ties),
        lambda: torch.randn(40, device=device),
        lambda: torch.zeros(40, device=device).bernoulli_(0.001),
        lambda: torch.randperm(9, device=device),
        lambda: F.dropout(ties),
        lambda: (ties + 1).multinomial(2),
        lambda: ties.sort(),
        lambda: ties.topk(5, sorted=False),
        lambda: (ties.max(1), ties.argmin(), ties.median(0), ties.mode(), ties.cummax(1)),
        lambda: F.max_pool2d(ties[None], 2, return_indices=True),
        lambda: ties[0].scatter(0, ties[1].long(), torch.randn(40).to(device)),
        lambda: ties[0].index_put([ties[1].long()], torch.randn(40).to(device)),
        lambda: ties.unique(sorted=False, return_inverse=True),
        lambda: (torch.linalg.eigh(square + square.T), torch.linalg.svd(square)),
        lambda: torch.linalg.qr(square),
        lambda: F.logsigmoid(square.clone().requires_grad_()).sum().backward(),
    ):
        call()


def run_reproduction(source, device):
    """Runs it in this process, on a device that is already open and may hold planted kernels."""
    source, count = re.subn(r"^device = .*$", "", source, flags=re.MULTILINE)
    assert count == 1
    exec(source, {"device": device})


def checked_bytes(report):
    found = (re.match(r"([\d,]+) bytes were copied", note) for note in report.notes)
    return sum(int(match[1].replace(",", "")) for match in found if match)


def assert_an_audit_checks_once(device, cache, monkeypatch):
    """On a live out-of-tree backend, whose driver must be known."""
    monkeypatch.setenv("OPSHIM_CACHE_DIR", str(cache))
    assert "driver" in driver_of(live.backend_of(device), 0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh())

    def audit(rows, **options):
        x = torch.randn(rows, 4)
        return opshim.audit(model, x, device, optimizer=torch.optim.SGD, **options)

    first, second, declined = audit(5), audit(9), audit(5, verify=False)
    assert [report.verified for report in (first, second, declined)] == ["once", "once", False]
    assert checked_bytes(first) > checked_bytes(second) == checked_bytes(declined) == 0
