"""The device's kernels report their own calls, and must tell what a dispatch mode would."""

import threading

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as modes

import opshim
from opshim._torch.dispatcher import has_kernel
from tests.support import rows

# Autograd detaches and reshapes by other ops when a mode is active.
BY_THE_MODE = ("aten::detach", "aten::view", "aten::_reshape_alias")


def work(device):
    layer = nn.Linear(3, 3).to(device)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    x = torch.ones(2, 3).to(device)
    with torch.no_grad():
        torch.special.airy_ai(x.t().flip(0))
    for _ in range(3):
        layer(x).unflatten(1, (1, 3)).squeeze().sum().backward()
        optimizer.step()


def test_the_report_is_that_of_a_mode(device):
    reports = []
    for options, depth in (({}, 0), ({"force": {"aten::lcm": "cpu"}}, 1)):
        with opshim.patch(report=False, **options) as session:
            assert len(modes()) == depth
            work(device)
        found = (row for row in session.report.ops if row.op not in BY_THE_MODE)
        reports.append([(row.key, row.calls, row.phases, row.via, row.lines) for row in found])
    assert reports[0] == reports[1]
    assert rows(session.report, route="cpu")[0].via == ["aten::special_airy_ai"]
    assert not has_kernel("aten::squeeze", "PrivateUse1")


def test_a_nested_patch_that_needs_a_mode_counts_each_call_once(device):
    x = torch.ones(2).to(device)
    with opshim.patch(report=False) as session:
        x.neg()
        with opshim.patch(report=False, force={"aten::lcm": "cpu"}):
            x.neg()
        assert not modes()
        x.neg()
    assert rows(session.report, op="aten::neg")[0].calls == 3


def test_another_thread_is_not_counted(device):
    x, results = torch.ones(1, 2).to(device), []
    with opshim.patch(report=False) as session:
        thread = threading.Thread(target=lambda: results.append(x.squeeze().neg().tolist()))
        thread.start()
        thread.join()
    assert results == [[-1, -1]]
    assert not session.report.ops


def test_subclasses_can_be_made(device):
    class Marked(torch.Tensor):
        pass

    x = torch.ones(1, 2).to(device)
    with opshim.patch(report=False):
        assert type(nn.Parameter(x)) is nn.Parameter
        assert type(x.as_subclass(Marked).squeeze()) is Marked


def test_the_report_names_the_op_that_raised(device):
    x = torch.ones(2).to(device)
    with pytest.raises(RuntimeError), opshim.patch(report=False) as session:
        x + torch.ones(3).to(device)
    assert session.report.stopped_in == "aten::add.Tensor"


def test_the_probe_of_inference_mode_is_not_counted(device):
    with opshim.patch(report=False) as session, torch.inference_mode():
        torch.ones(2, device=device)
    assert [row.op for row in session.report.ops] == ["aten::ones"]
