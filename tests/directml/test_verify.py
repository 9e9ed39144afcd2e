"""Verify alone, with no shipped rule, against the real backend's faults."""

import pytest
import torch

import opshim
from tests import verifying
from tests.support import rows


def operands(device):
    return torch.tensor([2.0, 3.0]).to(device), torch.tensor([True, False]).to(device)


def float_times_bool(device):
    x, mask = operands(device)
    y = x.clone()
    return x * mask, mask * x, y.mul_(mask), y, mask


def its_gradient(device):
    x, mask = operands(device)
    (x.requires_grad_() * mask).sum().backward()
    return [x.grad]


def a_write_seen_through_a_view(device):
    x, mask = operands(device)
    view = x[:1]
    x.masked_fill_(mask, 5.0)
    return x, view


def right_uses_of_views(device):
    first, second = torch.arange(4.0).to(device).chunk(2)
    x, grid = operands(device)[0], torch.arange(6.0).view(2, 3).to(device)
    x.detach().mul_(x)
    grid[1].add_(1)
    grid[:, 1].mul_(3)
    return first * second, x, grid


@pytest.mark.parametrize(
    "program", [float_times_bool, its_gradient, a_write_seen_through_a_view, right_uses_of_views]
)
def test_the_results_are_the_cpus(device, program):
    for verify in (True, "once", "once"):
        with opshim.patch(report=False, verify=verify, faults=False) as session:
            results = [tensor.cpu() for tensor in program(device)]
        torch.testing.assert_close(results, list(program("cpu")))
        if program is right_uses_of_views:
            assert rows(session.report, status="wrong") == []


@pytest.mark.parametrize("view_of", [lambda x: x[1:][:2], lambda x: x.chunk(2)[1]])
def test_a_write_to_a_view_is_never_lost_in_silence(device, view_of):
    expected, base = torch.ones(4), torch.ones(4).to(device)
    view_of(expected).add_(1)
    try:
        with opshim.patch(report=False, verify=True, faults=False):
            view_of(base).add_(1)
    except RuntimeError as error:
        assert "does not reach the view's base" in str(error)
    else:
        torch.testing.assert_close(base.cpu(), expected)


def test_an_audit_checks_once(device, tmp_path, monkeypatch):
    verifying.assert_an_audit_checks_once(device, tmp_path, monkeypatch)
