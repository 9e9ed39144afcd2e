"""Which route serves a gap, and what the user can choose."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import opshim
from opshim.impls import custom
from opshim.routing.recording import LOCATED_CALLS
from tests.support import rows


@pytest.fixture(autouse=True)
def _no_custom_functions(monkeypatch):
    monkeypatch.setattr(custom, "_functions", {})


def routes_of(session, prefix):
    return {row.route for row in session.report.ops if row.op.startswith(prefix)}


def test_a_decomposition_is_chosen_only_if_its_leaves_stay_on_the_device():
    x = torch.randn(5)
    for profile, route in (("vulkan", "decomposition"), ("bare", "cpu")):
        device = opshim.emulate(profile, without=["aten::hardswish"])
        with opshim.patch(report=False) as session:
            assert_close(F.hardswish(x.to(device)).cpu(), F.hardswish(x))
        (row,) = session.report.gaps
        assert (row.op, row.route, row.calls) == ("aten::hardswish", route, 1)
        assert (row.bytes_copied > 0) == (route == "cpu")


def test_a_failed_trial_leaves_an_in_place_argument_as_it_was(monkeypatch):
    from opshim.impls import decompositions

    def spoils(x):
        x.add_(1)
        return x.copy_(torch.special.airy_ai(x))

    op, find = torch.ops.aten.hardswish_.default, decompositions.find
    monkeypatch.setattr(decompositions, "find", lambda o: [spoils] if o is op else find(o))
    device = opshim.emulate("directml", without=["aten::hardswish_", "aten::hardswish"])
    x = torch.randn(5)
    with opshim.patch(report=False):
        for _ in range(2):
            assert_close(F.hardswish(x.to(device), inplace=True).cpu(), F.hardswish(x))


def test_an_unserved_gap_raises_a_few_lines_and_is_in_the_report():
    device = opshim.emulate("bare")
    patch = opshim.patch(report=False, routes=("decomposition", "opencl"))
    with patch as session, pytest.raises(opshim.UnsupportedOpError) as caught:
        torch.rand(2, 3).to(device).erfinv()
    message = str(caught.value)
    assert isinstance(caught.value, NotImplementedError)
    assert len(message.splitlines()) <= 8
    for part in ("aten::erfinv.out", "float32[2, 3]", "cpu: not among the allowed", "register"):
        assert part in message
    assert [row.op for row in session.report.unserved] == ["aten::erfinv.out"]


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize("inference", [True, False])
@pytest.mark.parametrize(
    ("name", "route"),
    [
        ("aten::addmm", "cpu"),
        ("aten::addmm", "decomposition"),
        ("aten::linear", "cpu"),
        ("aten::linear", "decomposition"),
        ("aten::relu", "cpu"),
    ],
)
def test_force_diverts_an_op_that_the_backend_has(name, route, inference, trace):
    device = opshim.emulate("vulkan")
    inputs = [torch.randn(4, 3), torch.randn(2, 3), torch.randn(2)]

    def run(where):
        leaves = [t.to(where, copy=True).requires_grad_(not inference) for t in inputs]
        with torch.inference_mode(inference):
            y = F.linear(*leaves).relu()
        grads = () if inference else torch.autograd.grad(y.pow(2).sum(), leaves)
        return [t.cpu() for t in (y, *grads)]

    with opshim.patch(report=False, trace=trace, force={name: route}) as session:
        assert_close(run(device), run("cpu"))
    assert routes_of(session, name) == {route}
    assert all(row.bytes_copied for row in rows(session.report, route="cpu"))


def test_force_reaches_a_kernel_on_the_autograd_key():
    device = opshim.emulate("ocl")
    x = torch.randn(5, requires_grad=True)
    with opshim.patch(report=False, force={"aten::relu": "cpu"}) as session:
        (grad,) = torch.autograd.grad(x.to(device).relu().sum(), x)
    assert_close(grad, (x > 0).float())
    assert routes_of(session, "aten::relu") == {"cpu"}


def test_a_forced_op_that_is_missing_keeps_the_backends_name_for_it():
    device = opshim.emulate("directml", without=["aten::silu"])
    with opshim.patch(report=False, force={torch.ops.aten.silu: "cpu"}) as session:
        F.silu(torch.randn(3).to(device))
    assert [row.key for row in session.report.gaps] == [("aten::silu.out", "missing", "cpu")]


def test_a_forced_route_that_cannot_serve_is_an_error(device):
    patch = opshim.patch(report=False, force={"aten::exp": "custom"})
    with patch, pytest.raises(opshim.UnsupportedOpError, match="no function is registered"):
        torch.rand(3).to(device).exp()


def test_a_custom_function_serves_every_form_and_keeps_the_derivative(device):
    calls = []

    @opshim.register("aten::erfinv")
    def erfinv(x):
        calls.append(x.device)
        return x.cpu().erfinv().to(x.device)

    x = torch.rand(4, requires_grad=True)
    with opshim.patch(report=False) as session:
        y = x.to(device).erfinv()
        assert_close(x.detach().to(device).erfinv_().cpu(), x.detach().erfinv())
        assert calls == [device, device]
        assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(x.erfinv().sum(), x))
    assert routes_of(session, "aten::erfinv") == {"custom"}


@pytest.mark.parametrize(("name", "inner"), [("erfinv", "cpu"), ("exp", None)])
def test_a_custom_function_may_call_its_own_op(device, name, inner):
    function = getattr(torch, name)
    opshim.register(name)(lambda x: function(x) + 1)
    x = torch.rand(4)
    with opshim.patch(report=False, routes=["cpu"], force={name: "custom"}) as session:
        assert_close(function(x.to(device)).cpu(), function(x) + 1)
    assert routes_of(session, f"aten::{name}") == {"custom", inner} - {None}


def test_a_bug_in_a_custom_function_is_not_hidden_by_another_route(device):
    opshim.register("aten::erfinv")(lambda x: 1 / 0)
    with opshim.patch(report=False), pytest.raises(ZeroDivisionError):
        torch.rand(4).to(device).erfinv()


def test_a_users_mistake_on_a_missing_op_raises_the_cpus_error():
    device = opshim.emulate("bare")
    x = torch.randn(3).to(device)
    with opshim.patch(report=False) as session, pytest.raises(IndexError, match="out of range"):
        x.index_select(0, torch.tensor([7]).to(device))
    assert not session.report.unserved and not rows(session.report, status="failed")


def test_forcing_the_copy_that_a_round_trip_is_made_of_does_not_loop(device):
    x = torch.randn(3, 4)
    with opshim.patch(report=False, force={"aten::copy_": "cpu"}):
        assert_close(x.to(device).t().contiguous().cpu(), x.t())


@pytest.mark.parametrize("key", ["CPU", "CompositeImplicitAutograd", "CompositeExplicitAutograd"])
def test_an_op_that_gets_its_kernel_inside_the_block(device, key):
    with opshim.patch(report=False) as session:
        library = torch.library.Library(f"late_{key}", "FRAGMENT")
        library.define("twice(Tensor x) -> Tensor")
        twice = getattr(torch.ops, f"late_{key}").twice
        library.impl("twice", lambda x: x * 2, key)
        x = torch.ones(2).to(device).requires_grad_("Implicit" in key)
        y = twice(x)
        assert y.tolist() == [2, 2]
        if x.requires_grad:
            assert torch.autograd.grad(y.sum(), x)[0].tolist() == [2, 2]
    assert [row.route for row in session.report.gaps] == ["cpu"] * (key == "CPU")


def test_a_custom_function_serves_an_op_that_only_cuda_has(device):
    library = torch.library.Library("cuda_only", "FRAGMENT")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CUDA")
    with opshim.patch(report=False):
        opshim.register("cuda_only::twice")(lambda x: x + x)
        assert torch.ops.cuda_only.twice(torch.ones(2).to(device)).tolist() == [2, 2]


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.exp(),
        lambda x: x.clone().exp_(),
        lambda x: x.t().exp(),
        lambda x: x + 2,
        lambda x: x[:0].exp(),
        lambda x: torch.complex(x, x).conj().exp(),
        lambda x: x.median(),
        lambda x: torch.ops.aten.native_layer_norm(x, [3], None, None, 0.1),
        lambda x: torch.geqrf(x),
        lambda x: torch.nansum(x, 0, out=x.new_empty(0)),
        lambda x: torch.cumsum(x, 0, out=x.new_empty(3, 3).t()),
    ],
)
def test_a_round_trip_that_has_become_routine_gives_the_same_results_and_counts(function, trace):
    device = opshim.emulate("bare")
    x = torch.randn(3, 3)

    def totals(calls):
        with opshim.patch(report=False, routes=["cpu"], trace=trace) as session:
            for _ in range(calls):
                actual = function(x.to(device))
            assert_close(actual, function(x), check_device=False)
        return {r.op: (r.calls / calls, r.bytes_copied / calls) for r in session.report.gaps}

    assert totals(2 * LOCATED_CALLS) == totals(1)
