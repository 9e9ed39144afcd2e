"""The list of routes, and what the router logs about them."""

import json
import logging

import pytest
import torch
from torch.testing import assert_close

import opshim
from opshim.backends.profile import load_profile
from opshim.compare.reference import Reference
from opshim.impls import decompositions
from opshim.report import schema
from opshim.routing import routes
from opshim.routing.recording import LOCATED_CALLS
from opshim.tools.ops.forecast import Forecast

ERFINV = torch.ops.aten.erfinv.out


class LookupRoute(routes.Route):
    name = "lookup"
    absent = "it has no table for this op"

    def candidates(self, request):
        if request.op is ERFINV:
            yield routes.Candidate(lambda x, out: out.copy_(torch.full(x.shape, 7.0)))

    def differentiable(self, op, on_host):
        return lambda x, weight, bias=None: x * 7

    def has_kernel(self, op, table):
        return op is ERFINV


def test_one_class_adds_a_route(request):
    with pytest.raises(opshim.InputError, match="no route 'lookup'"):
        opshim.patch(routes=["lookup"])
    assert Forecast(load_profile("bare")).route(ERFINV) == "cpu"
    route = LookupRoute()
    routes.ROUTES.insert(-1, route)
    request.addfinalizer(lambda: routes.ROUTES.remove(route))

    assert Forecast(load_profile("bare")).route(ERFINV) == "lookup"
    x = torch.rand(2, 2).to(opshim.emulate("bare"))
    with opshim.patch(report=False) as session:
        assert x.erfinv().tolist() == [[7, 7], [7, 7]]
    assert [row.key for row in session.report.gaps] == [("aten::erfinv.out", "missing", "lookup")]

    unserved = pytest.raises(opshim.UnsupportedOpError, match="lookup: it has no table")
    with opshim.patch(report=False, routes=["lookup"]), unserved:
        x.lgamma()

    with opshim.patch(report=False, force={"aten::linear": "lookup"}):
        y = torch.nn.functional.linear(x.requires_grad_(), x)
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [[7, 7], [7, 7]]


def test_a_saved_report_can_name_every_route():
    assert {route.name for route in routes.ROUTES} <= set(schema.ROUTES)


@pytest.mark.parametrize("trace", [True, False])
def test_a_rule_against_the_cpu_holds_for_every_call(tmp_path, trace):
    rule = {"op": ERFINV.name(), "status": "wrong", "reason": "a test", "avoid": ["cpu"]}
    rule["when"] = [{"arg": "self", "dtype": ["float16"]}]
    path = tmp_path / "faults.json"
    path.write_text(json.dumps({"format": 1, "ops": [], "faults": [rule]}), encoding="utf-8")
    host = torch.rand(3)
    device = opshim.emulate("bare")
    x, half = host.to(device), host.half().to(device)
    with opshim.patch(report=False, routes=["cpu"], faults=path, trace=trace):
        for _ in range(LOCATED_CALLS + 2):
            assert_close(x.erfinv().cpu(), host.erfinv())
            with pytest.raises(opshim.UnsupportedOpError, match="cpu: it is known to go wrong"):
                half.erfinv()


def run_erfinv_with(decomposition, monkeypatch):
    find = decompositions.find
    monkeypatch.setattr(
        decompositions, "find", lambda op: [decomposition] if op is ERFINV else find(op)
    )
    x, device = torch.rand(3), opshim.emulate("bare")
    with opshim.patch(report=False) as session:
        for _ in range(2):
            assert_close(x.to(device).erfinv().cpu(), x.erfinv())
    return [note for note in session.report.notes if "bug" in note]


def warnings_in(caplog):
    return [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_the_debug_log_says_why_each_route_was_taken_or_refused(monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "opshim")
    run_erfinv_with(lambda x, out: x.lgamma(), monkeypatch)
    for part in (
        "aten::erfinv.out cannot take the opencl route: no kernel can reach",
        "aten::erfinv.out was declined by the decomposition route: it needs aten::lgamma.out",
        "aten::erfinv.out is missing (no kernel), and took the cpu route",
    ):
        assert part in caplog.text


@pytest.mark.parametrize(
    ("bug", "kind"),
    [
        (lambda x, out: x.no_such_method(), AttributeError),
        (lambda x, out: x.shape[5], IndexError),
        (lambda x: x, TypeError),
        (lambda x, out: 1 / 0, ZeroDivisionError),
    ],
)
def test_a_bug_in_a_decomposition_is_logged_once_and_noted(monkeypatch, caplog, bug, kind):
    (note,) = run_erfinv_with(bug, monkeypatch)
    assert "aten::erfinv.out" in note and kind.__name__ in note
    (record,) = warnings_in(caplog)
    assert record.exc_info[0] is kind


@pytest.mark.parametrize("refused", [lambda x, out: x.view(5), lambda x, out: x.size(5)])
def test_what_torch_refuses_is_no_bug(monkeypatch, caplog, refused):
    assert not run_erfinv_with(refused, monkeypatch)
    assert not warnings_in(caplog)


def test_the_users_own_mistake_is_no_bug(monkeypatch, caplog):
    op = torch.ops.aten.cumsum.out
    monkeypatch.setattr(
        decompositions, "find", lambda o: [lambda x, dim, **_: x.shape[dim]] * (o is op)
    )
    x = torch.rand(3).to(opshim.emulate("bare"))
    with opshim.patch(report=False), pytest.raises(IndexError, match="Dimension out of range"):
        op(x, 5, out=torch.empty_like(x))
    assert not warnings_in(caplog)


def test_a_bug_in_the_verifier_is_logged_and_noted(monkeypatch, caplog):
    monkeypatch.setattr(Reference, "__init__", lambda *args: {}["missing"])
    x = torch.ones(3).to(opshim.emulate("vulkan"))
    with opshim.patch(report=False, verify=True) as session:
        y = x + x
    assert y.tolist() == [2, 2, 2]
    assert any("the check of aten::add.Tensor raised KeyError" in n for n in session.report.notes)
    assert warnings_in(caplog)[0].exc_info[0] is KeyError


def test_the_table_of_decompositions_can_be_traced_without_data():
    from torch.fx.experimental.proxy_tensor import make_fx

    def check(op, *args):
        function = decompositions.table()[op][0]
        graph = make_fx(lambda *args: function(*args), tracing_mode="fake")(*args)
        assert op not in {node.target for node in graph.graph.nodes}
        assert_close(graph(*args), op(*args))

    aten, x = torch.ops.aten, torch.randn(2, 3)
    check(aten.hardswish.default, x)
    check(aten.silu_backward.default, x, x)
    check(aten.lerp.Tensor, x, x * 2, x.abs())
