import copy
import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import opshim
from benchmarks import workloads
from opshim.impls import decompositions
from opshim.routing.verify.verifier import Verifier
from tests.support import rows
from tests.verifying import (
    assert_open_results_raise_no_alarm,
    assert_trains_without_alarm,
    run_reproduction,
)

aten = torch.ops.aten


def verified(**options):
    return opshim.patch(report=False, verify=True, **options)


def wrong(session):
    return {row.op: row for row in rows(session.report, status="wrong")}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda x: x.tanh() * 1.001, "the largest error is"),
        (lambda x: x.tanh().half().float(), "values differ"),
        (lambda x: x.tanh().where(x != x.max(), torch.nan), "1 of 12 values"),
        (lambda x: x.tanh().flatten(), "shape [12] where the CPU gives [3, 4]"),
        (lambda x: x.tanh().half(), "dtype float16 where the CPU gives float32"),
    ],
)
def test_a_wrong_result_is_reported_and_replaced(device, plant, fault, reason):
    plant("aten::tanh", fault)
    x = torch.randn(3, 4)
    with verified() as session:
        for scale in (1, 2, 3):
            torch.testing.assert_close((x * scale).to(device).tanh().cpu(), (x * scale).tanh())
    (row,) = rows(session.report, op="aten::tanh")
    assert (row.status, row.calls) == ("wrong", 3)
    assert reason in row.reason
    assert any("copied to the CPU" in note for note in session.report.notes)
    with pytest.raises(AssertionError):
        run_reproduction(row.reproduction, device)


def lose_write(x, other, alpha=1):
    return x


def turn_bool(x, other, alpha=1):
    x.data = x.bool()
    return x


def spoil_input(x, other, alpha=1):
    x.copy_(x + other)
    other.zero_()
    return x


def ignore_strides(x, other, alpha=1):
    total = (x + other).contiguous()
    x.as_strided((x.numel() * 2 - 1,), (1,)).zero_()
    return x.copy_(total)


@pytest.mark.parametrize("fault", [lose_write, turn_bool, spoil_input, ignore_strides])
def test_a_wrong_effect_is_undone(device, plant, fault):
    plant("aten::add_.Tensor", fault, raw=True)
    base, other = torch.randn(12), torch.randn(6)
    with verified() as session:
        there, added = base.to(device), other.to(device)
        view = there[::2]
        assert view.add_(added) is view
    base[::2] += other
    torch.testing.assert_close((there.cpu(), view.cpu(), added.cpu()), (base, base[::2], other))
    assert set(wrong(session)) == {"aten::add_.Tensor"}


def test_a_fault_on_strided_tensors_is_cured_by_contiguous_copies(device, plant):
    plant("aten::neg_", lambda x: x.copy_(-x) if x.is_contiguous() else x, raw=True)
    with verified() as session:
        x = torch.ones(3, 4).to(device)
        x[:, 1].neg_()
        x[0].neg_()
    assert x.cpu().tolist() == [[-1, 1, -1, -1], [1, -1, 1, 1], [1, -1, 1, 1]]
    found = {(r.status, r.route, r.calls) for r in rows(session.report, op="aten::neg_")}
    assert found == {("wrong", "native", 1), ("native", "native", 1)}


def test_an_out_tensor_that_stays_empty(device, plant):
    plant("aten::cumsum.out", lambda *args, out, **kwargs: out, raw=True)
    with verified() as session:
        out = torch.empty(0, device=device)
        torch.cumsum(torch.ones(3).to(device), 0, out=out)
    assert out.cpu().tolist() == [1, 2, 3]
    assert "shape [0]" in wrong(session)["aten::cumsum.out"].reason


def test_random_numbers_that_are_never_written(device, plant):
    plant("aten::uniform_", lambda x, *args, **kwargs: x, raw=True)
    with verified() as session:
        x = torch.zeros(64).to(device).uniform_(1, 2)
    assert x.cpu().min() >= 1
    assert "aten::uniform_" in wrong(session)


def test_tiny_gradients_that_come_back_as_zeros(device, plant):
    plant("aten::sigmoid_backward", lambda grad, output: grad * 0)
    host = torch.randn(5, requires_grad=True)
    x = host.detach().to(device).requires_grad_()
    with verified() as session:
        for leaf in (host, x):
            (leaf.sigmoid().sum() * 1e-9).backward()
    torch.testing.assert_close(x.grad.cpu(), host.grad, atol=0, rtol=1e-5)
    assert wrong(session)["aten::sigmoid_backward"].phases == ["backward"]


def test_a_lack_of_digits_is_blamed_on_the_dtype_at_any_rank(device, plant):
    plant("aten::tanh", lambda x: x.tanh() * 1.001)
    with verified() as session:
        torch.randn(3, 4).to(device).t().tanh()
    assert session.report.faults[0]["when"] == [{"arg": "self", "dtype": ["float32"]}]


def test_zeros_do_not_vouch_for_a_kernel(device, plant):
    plant("aten::tanh", torch.sin)
    with verified():
        results = [x.to(device).tanh().cpu() for x in (torch.zeros(2), torch.ones(2))]
    torch.testing.assert_close(results[1], torch.ones(2).tanh())


def test_a_signature_that_was_right_is_not_copied_again(device):
    with verified() as session:
        x = torch.randn(8).to(device)
        x * 0.123
        notes = session.report.notes
        for step in range(1, 20):
            x * (0.1 + step / 1000)
        assert session.report.notes == notes != []


def test_a_wrong_decomposition_is_left_for_the_cpu(monkeypatch):
    device = opshim.emulate("directml", without=["aten::erfinv"])
    find = decompositions.find
    fakes = {aten.erfinv.default: [torch.neg], aten.erfinv.out: [torch.neg]}
    monkeypatch.setattr(decompositions, "find", lambda op: fakes.get(op) or find(op))
    x = torch.rand(4)
    with verified() as session:
        torch.testing.assert_close(x.to(device).erfinv().cpu(), x.erfinv())
    row = wrong(session)["aten::erfinv"]
    assert (row.route, row.reason[:26]) == ("cpu", "by the decomposition route")
    with verified(routes=["decomposition"]), pytest.raises(opshim.UnsupportedOpError):
        x.to(device).erfinv()


class HalfGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * (x > 0).float()  # `clamp` with one bound is a fault of the emulated device.

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.saved_tensors[0] > 0).float() / 2


@pytest.mark.parametrize(
    ("name", "fault", "reason"),
    [
        ("aten::relu", HalfGradient.apply, "gradient of self"),
        ("aten::linear", lambda x, weight, bias: x @ weight.t(), "result 1"),
    ],
)
def test_a_wrong_kernel_on_the_autograd_key(device, plant, name, fault, reason, tmp_path):
    plant(name, fault, "AutogradPrivateUse1", raw=True)
    original, x = nn.Sequential(nn.Linear(4, 3), nn.ReLU()), torch.randn(5, 4)

    def run(device):
        model = copy.deepcopy(original).to(device)
        y = checkpoint(model, x.to(device), use_reentrant=False)
        y.square().sum().backward()
        with torch.no_grad():
            return y.cpu(), model(x.to(device)).cpu(), [p.grad.cpu() for p in model.parameters()]

    expected = run("cpu")
    with verified(faults=False) as session:
        torch.testing.assert_close(run(device), expected)
    assert set(wrong(session)) == {name}
    row = next(r for r in rows(session.report, status="wrong") if "backward" in r.reproduction)
    assert row.reason.startswith(reason)
    with pytest.raises(AssertionError):
        run_reproduction(row.reproduction, device)
    session.report.save(tmp_path / "report.json")
    with opshim.patch(report=False, faults=tmp_path / "report.json"):
        torch.testing.assert_close(run(device), expected)


class NoBackward(HalfGradient):
    @staticmethod
    def backward(ctx, grad):
        raise RuntimeError("Failed to build program")


def test_a_backward_that_raises_on_the_autograd_key_needs_no_verify(device, plant):
    plant("aten::relu", NoBackward.apply, "AutogradPrivateUse1", raw=True)
    x = torch.tensor([-1.0, 2.0]).to(device).requires_grad_()
    with opshim.patch(report=False, faults=False) as session:
        x.relu().sum().backward()
    assert x.grad.cpu().tolist() == [0, 1]
    (row,) = rows(session.report, op="aten::relu")
    assert (row.status, row.reason) == ("failed", "Failed to build program")
    assert row.reproduction.endswith(".sum().backward()\n")


def test_right_kernels_on_the_autograd_key_work_during_and_after():
    device = opshim.emulate("ocl")
    x = torch.randn(2, 4, 4)
    for verify in (True, False):
        with opshim.patch(report=False, verify=verify) as session:
            y = F.max_pool2d(x.to(device).requires_grad_().relu(), 2)
            torch.testing.assert_close(y.cpu(), F.max_pool2d(x.relu(), 2))
        assert not wrong(session)


@pytest.mark.parametrize("trace", [True, False])
def test_the_faults_of_a_saved_report_are_avoided_later(device, plant, tmp_path, trace):
    plant("aten::_softmax", lambda x, dim, half: x.softmax(-1))
    path, x = tmp_path / "report.json", torch.randn(7, 5)
    with opshim.patch(report=path, verify=True):
        torch.randn(2, 3).to(device).softmax(0)
    assert [fault["op"] for fault in json.loads(path.read_bytes())["faults"]] == [
        "aten::_softmax.default"
    ]
    with opshim.patch(report=False, faults=path, trace=trace) as session:
        for dim in (0, 1):
            torch.testing.assert_close(x.to(device).softmax(dim).cpu(), x.softmax(dim))
    assert wrong(session)["aten::_softmax"].calls == 1


def test_a_guard_stands_before_the_newest_kernel(device, plant):
    plant("aten::sum.IntList_out", lambda x, *args, out, **kwargs: out.fill_(7), raw=True)
    with opshim.patch(report=False):
        assert torch.ones(2, 2).to(device).sum(0).tolist() == [7, 7]


def test_the_users_mistake_is_no_finding(device):
    with verified() as session, pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.ones(2, 3).to(device) @ torch.ones(2, 3).to(device)
    assert not session.report.gaps
    assert not any("not verified" in note for note in session.report.notes)


def test_verifying_does_not_change_the_random_numbers(device):
    def draws(verify):
        torch.manual_seed(1)
        with opshim.patch(report=False, verify=verify):
            return F.dropout(torch.randn(50, device=device)).cpu(), torch.rand(3)

    torch.testing.assert_close(draws(True), draws(False))


def test_other_right_answers_raise_no_alarm(device, plant):
    def last_of_ties(x, dim=None, keepdim=False):
        return x.shape[dim] - 1 - x.flip(dim).argmax(dim, keepdim)

    def flipped_eigenvectors(x, UPLO="L", compute_v=True):
        values, vectors = torch.linalg.eigh(x.cpu())
        return values.to(device), (-vectors).to(device)

    def summed_in_float32_chunks(x, dtype=None):
        return sum(part.sum() for part in x.flip(0).chunk(500))

    plant("aten::argmax", last_of_ties)
    plant("aten::_linalg_eigh", flipped_eigenvectors, raw=True)
    plant("aten::sum", summed_in_float32_chunks)
    x, long = torch.randn(5, 5), torch.randn(100_000)
    with verified(faults=False) as session:
        assert torch.ones(2, 3).to(device).argmax(1).tolist() == [2, 2]
        torch.linalg.eigh((x + x.T).to(device))
        (long - long.mean()).to(device).sum()
    assert not wrong(session)


def test_open_results_raise_no_alarm(device):
    assert_open_results_raise_no_alarm(device)


@pytest.mark.parametrize("name", workloads.NAMES)
def test_the_workloads_raise_no_alarm(device, name):
    assert_trains_without_alarm(name, device)


def test_what_is_remembered_does_not_grow_with_the_shapes(device, plant, monkeypatch):
    monkeypatch.setattr("opshim._base.bounded._MOST_REMEMBERED", 50)
    plant("aten::tanh", torch.sin)
    with verified() as session:
        sizes = []
        for count in (120, 240):
            for n in range(1, count):
                torch.ones([n] + [1] * (n % 7), dtype=[torch.half, torch.float][n % 2]).to(
                    device
                ).tanh()
            sizes.append(len(session.report.to_json()))
        router = opshim.session.scopes.router_for(opshim.backends.live.backend_of(device))
        (findings,) = router.helper(Verifier)._findings.values()
        assert len(findings._checks_left) <= 50
    assert sizes[1] < sizes[0] * 1.02


def test_an_out_that_is_also_an_input_is_checked_anew(device, plant):
    def add(first, second, *, alpha=1, out):
        return out.copy_(second).copy_(out.cpu() * alpha + first.cpu())

    plant("aten::add.out", add, raw=True)
    x, y, z = (torch.full((3,), value).to(device) for value in (1.0, 2.0, 0.0))
    with verified():
        assert torch.add(x, y, out=z).tolist() == torch.add(x, y, out=x).tolist() == [3, 3, 3]


def test_a_result_that_is_its_input(device, plant):
    plant("aten::abs", torch.Tensor.detach, raw=True)
    x = torch.ones(3).to(device)
    with verified() as session:
        x.abs().add_(1)
    assert x.tolist() == [1, 1, 1]
    assert "shares memory" in wrong(session)["aten::abs"].reason


def test_the_copy_inside_a_reshape_in_inference_mode(device, plant):
    plant("aten::clone", lambda x, memory_format=None: x.contiguous() + 1)
    x = torch.randn(3, 4)
    with verified() as session, torch.inference_mode():
        torch.testing.assert_close(x.to(device).T.reshape(-1).cpu(), x.T.reshape(-1))
    assert "aten::clone" in wrong(session)


def test_a_saved_fault_of_a_route_holds_in_each_later_run(monkeypatch, tmp_path):
    device = opshim.emulate("directml", without=["aten::flip"])
    find, fakes = decompositions.find, {aten.flip.default: [lambda x, dims: x.neg()]}
    monkeypatch.setattr(decompositions, "find", lambda op: fakes.get(op) or find(op))
    x, path = torch.rand(4), tmp_path / "faults.json"
    for options in ({"verify": True}, {"faults": path}, {"faults": path, "trace": False}):
        with opshim.patch(report=path, **options):
            torch.testing.assert_close(x.to(device).flip(0).cpu(), x.flip(0))


def test_a_session_that_is_entered_again_keeps_what_it_learned(device, plant):
    calls, session, x = [], verified(), torch.randn(3)
    plant("aten::tanh", lambda x: calls.append(1) or x + 1)
    for _ in range(3):
        with session:
            torch.testing.assert_close(x.to(device).tanh().cpu(), x.tanh())
    assert (len(calls), wrong(session)["aten::tanh"].calls) == (1, 3)


def test_a_downcast_is_no_finding(device):
    with verified(float64="downcast") as session:
        x = torch.ones(2, dtype=torch.float64).to(device) + torch.ones(2, device=device).double()
        total = x.sum(dtype=torch.float64) + torch.ones((), dtype=torch.float64, device=device)
    assert (total.item(), total.dtype, session.report.faults) == (5, torch.float32, [])


def test_a_move_to_the_meta_device_has_nothing_to_verify(device):
    with verified():
        x = torch.ones(2).to(device)
        assert x.to("meta").is_meta and torch.ones_like(x, device="meta").is_meta


def retype_input(x, other):
    result = torch.maximum(x, x).copy_(x.cpu() * other.cpu())
    other.data = other.bool()
    return result


def test_an_input_whose_dtype_is_changed(device, plant):
    plant("aten::mul.Tensor", retype_input, raw=True)
    x, y = torch.tensor([2.0, 3.0]).to(device), torch.tensor([4.0, 0.0]).to(device)
    with verified() as session:
        assert (x * y).tolist() == [8, 0]
    torch.testing.assert_close(y.cpu(), torch.tensor([4.0, 0.0]))
    assert wrong(session)["aten::mul.Tensor"].reason == "it turns a float32 argument into bool"


def test_a_write_that_other_views_never_see(device, plant):
    def move(x):
        x.data = (-x.cpu()).to(device)
        return x

    plant("aten::neg_", move, raw=True)
    base = torch.ones(4).to(device)
    with verified() as session:
        other = base.view(2, 2)
        base[2:].neg_()
    assert other.tolist() == [[1, 1], [-1, -1]]
    assert "other views" in wrong(session)["aten::neg_"].reason


def test_a_write_that_changes_nothing_does_not_vouch_for_a_kernel(device, plant):
    plant("aten::abs_", lambda x: x, raw=True)
    with verified():
        results = [torch.full((2,), value).to(device).abs_().tolist() for value in (1.0, -1.0)]
    assert results == [[1, 1], [1, 1]]
