"""patch() end to end: models that fail without it train like the CPU with it."""

import asyncio
import json
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opshim
from opshim._torch.dispatcher import registered
from opshim.backends import live
from tests.support import rows, train


def classifier():
    x, y = torch.randn(6, 4), torch.rand(6, 3)
    model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(dim=1))
    return model, lambda m, d: nn.functional.mse_loss(m(x.to(d)), y.to(d))


def encoder():
    x = torch.randn(5, 2, 8)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return model, lambda m, d: (m(x.to(d)) * x.to(d)).mean()


def padded():
    x = torch.randn(2, 2, 5, 5)
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReplicationPad2d(1), nn.Conv2d(2, 1, 3))
    return model, lambda m, d: m(x.to(d)).pow(2).mean()


def policy():
    x, action = torch.randn(6, 4), torch.randint(3, (6,))

    def loss(m, d):
        return -torch.distributions.Categorical(logits=m(x.to(d))).log_prob(action.to(d)).mean()

    return nn.Linear(4, 3), loss


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize(
    ("make", "profile", "without", "phase"),
    [
        (classifier, "directml", ["aten::_softmax_backward_data.out"], "backward"),
        (encoder, "directml", ["aten::bmm.out"], "forward"),
        (padded, "directml", ["aten::replication_pad2d.out"], "forward"),
        (policy, "ocl", ["aten::amax.out", "aten::_copy_from_and_resize"], "forward"),
    ],
)
def test_a_model_that_fails_unpatched_trains_like_the_cpu(make, profile, without, phase, trace):
    op = without[0]
    device = opshim.emulate(profile, without=[op.partition(".")[0], *without[1:]])
    model, loss = make()
    with pytest.raises(NotImplementedError, match="Could not run"):
        train(model, loss, device)
    with opshim.patch(report=False, trace=trace) as session:
        actual = train(model, loss, device)
    assert_close(actual, train(model, loss, "cpu"))
    found = rows(session.report, op=op, status="missing")
    assert found and all(phase in row.phases for row in found)


def test_a_gap_inside_another_op_has_its_own_name_and_says_what_led_to_it():
    device = opshim.emulate("directml", without=["aten::amax", "aten::logsumexp"])
    x = torch.randn(3, 4)
    with opshim.patch(report=False) as session:
        assert_close(x.to(device).logsumexp(1).cpu(), x.logsumexp(1))
    (row,) = rows(session.report, op="aten::amax.out")
    assert (row.status, row.calls, row.via) == ("missing", 1, ["aten::logsumexp"])
    assert row.signatures[0].startswith("float32[3, 4]")


def test_a_gap_in_backward_names_the_module_and_line_of_its_forward():
    device = opshim.emulate("directml", without=["aten::_softmax_backward_data"])
    with opshim.patch(report=False) as session:
        train(*classifier(), device)
    (row,) = rows(session.report, op="aten::_softmax_backward_data.out")
    assert row.modules == ["Sequential.1"]
    assert row.lines[0].startswith(__file__)


def test_the_optimizers_ops_have_their_phase_and_its_closure_does_not():
    device = opshim.emulate("bare")
    with opshim.patch(report=False) as session:
        weight = nn.Parameter(torch.ones(3).to(device))
        optimizer = torch.optim.Adam([weight], foreach=False)
        optimizer.step(lambda: weight.sin().sum().backward())
        nn.utils.clip_grad_norm_([weight], 1.0)
    phases = {row.op: row.phases for row in session.report.ops}
    assert phases["aten::sin.out"] == ["forward"]
    assert phases["aten::cos.out"] == ["backward"]
    assert phases["aten::sqrt.out"] == phases["aten::linalg_vector_norm.out"] == ["optimizer"]


def test_a_step_that_raises_does_not_leave_later_ops_in_its_phase():
    device = opshim.emulate("bare")

    class Broken(torch.optim.SGD):
        def step(self):
            raise KeyError

    with opshim.patch(report=False) as session:
        x = torch.ones(3).to(device)
        with pytest.raises(KeyError):
            Broken([nn.Parameter(x)]).step()
        x.tan()
    assert rows(session.report, op="aten::tan.out")[0].phases == ["forward"]


def test_leaving_by_an_exception_puts_torch_back(device):
    keys = ("PrivateUse1", "AutogradPrivateUse1", "BackendSelect", "CPU")
    before = [registered(key) for key in keys]
    x = torch.rand(3).to(device)
    patch = opshim.patch(report=False, force={"aten::linear": "cpu", "aten::mm": "cpu"})
    with pytest.raises(KeyError), patch as session:
        x.erfinv()
        raise KeyError("mine")
    assert [registered(key) for key in keys] == before
    assert not torch._C._len_torch_dispatch_stack()
    assert "KeyError" in session.report.error
    with pytest.raises(NotImplementedError, match="Could not run"):
        x.erfinv()


def test_patches_nest_and_the_outer_report_holds_the_inner_calls(device):
    x = torch.rand(3, 3).to(device)
    with opshim.patch(report=False) as outer:
        with opshim.patch(report=False, force={"aten::mm": "cpu"}) as inner:
            x.erfinv(), x @ x
            assert rows(outer.report, op="aten::erfinv.out")
        x.erfinv(), x @ x
    assert rows(inner.report, op="aten::erfinv.out")[0].calls == 1
    assert rows(outer.report, op="aten::erfinv.out")[0].calls == 2
    assert {(r.route, r.calls) for r in rows(outer.report, op="aten::mm")} == {
        ("cpu", 1),
        ("native", 1),
    }


def test_one_patch_can_be_entered_again_and_inside_itself(device):
    x = torch.rand(3).to(device)
    session = opshim.patch(report=False)
    with session, session:
        x.erfinv()
    with session:
        x.erfinv()
    assert rows(session.report, op="aten::erfinv.out")[0].calls == 2


def test_a_decorated_function_prints_its_gaps_once(device, capsys):
    @opshim.patch()
    def step(x):
        return x.to(device).erfinv().cpu()

    @opshim.patch
    def steps(x):
        yield x.to(device).erfinv().cpu()

    x = torch.rand(3)
    assert_close(step(x), x.erfinv())
    assert "erfinv" in capsys.readouterr().err
    step(x)
    assert capsys.readouterr().err == ""
    assert_close(list(steps(x)), [x.erfinv()])


def test_nothing_is_printed_without_a_gap_and_cpu_tensors_are_not_counted(device, capsys):
    with opshim.patch(force={"aten::erfinv": "decomposition"}) as session:
        torch.rand(3).erfinv()
    assert session.report.ops == []
    assert capsys.readouterr().err == ""


def test_a_path_saves_the_report_even_after_an_error(tmp_path):
    device, path = opshim.emulate("bare"), tmp_path / "report.json"
    with pytest.raises(KeyError), opshim.patch(report=path):
        torch.rand(3).to(device).erfinv()
        raise KeyError
    saved = json.loads(path.read_text(encoding="utf-8"))
    assert saved["backend"]["name"] == "bare"
    assert any(row["op"] == "aten::erfinv.out" and row["bytes_copied"] for row in saved["ops"])


def test_other_threads_gaps_are_filled_and_counted(device):
    x, results = torch.rand(3), []
    with opshim.patch(report=False) as session:
        thread = threading.Thread(target=lambda: results.append(x.to(device).erfinv().cpu()))
        thread.start()
        thread.join()
    assert_close(results, [x.erfinv()])
    assert rows(session.report, op="aten::erfinv.out")


def test_a_patch_outlives_the_one_that_another_thread_closes(device):
    x, results = torch.rand(3), []
    opened, closed = threading.Event(), threading.Event()

    def work():
        with opshim.patch(report=False):
            opened.set()
            closed.wait(60)
            results.append(x.to(device).erfinv().cpu())

    thread = threading.Thread(target=work)
    with opshim.patch(report=False):
        thread.start()
        opened.wait(60)
    closed.set()
    thread.join()
    assert_close(results, [x.erfinv()])


def test_the_profile_can_change_inside_the_block(device):
    x = torch.rand(3)
    with opshim.patch(report=False) as session:
        assert_close(x.to(opshim.emulate("bare")).exp().cpu(), x.exp())
    assert session.report.backend["name"] == "bare"
    assert rows(session.report, op="aten::exp.out", status="missing")


def test_an_idle_gpu_beside_the_device_does_not_take_its_report(device, monkeypatch):
    present = [*live.present(), live.Backend("xpu", "xpu", "XPU")]
    monkeypatch.setattr(live, "present", lambda: present)
    with opshim.patch(report=False, trace=False) as session:
        torch.ones(2).to(device).exp()
    assert session.report.backend["name"] == "directml"


def test_lazy_conjugates_keep_their_meaning_under_the_mode():
    device = opshim.emulate("bare")
    x = torch.randn(4, dtype=torch.complex64)
    with opshim.patch(report=False):
        actual = torch.linalg.vecdot(x.to(device), x.flip(0).to(device)).cpu()
    assert_close(actual, torch.linalg.vecdot(x, x.flip(0)))


@pytest.mark.parametrize("on_cpu", [False, True])
def test_a_stacked_result_can_be_written_to_under_the_mode(device, on_cpu):
    with opshim.patch(report=False):  # A GRU with batch_first does this.
        x = torch.ones(2, device="cpu" if on_cpu else device, requires_grad=True)
        torch.stack([x, x]).transpose_(0, 1).mul_(3).sum().backward()
        assert x.grad.tolist() == [6, 6]


@pytest.mark.parametrize("limits", [{}, {"tol": 0.5}, {"atol": torch.tensor(0.5), "rtol": None}])
def test_an_out_tensor_that_torch_forgets_under_a_mode_is_written(limits):
    device = opshim.emulate("bare")
    x = torch.tensor([2.0, 0.1, 0.0]).diag()
    expected = torch.linalg.matrix_rank(x, **limits)
    with opshim.patch(report=False):
        for where in ("cpu", device):
            out = torch.tensor(7).to(where)
            moved = {k: v.to(where) if torch.is_tensor(v) else v for k, v in limits.items()}
            assert torch.linalg.matrix_rank(x.to(where), **moved, out=out) is out
            assert out.item() == expected


@pytest.mark.parametrize("profile", ["ocl", "mps"])
def test_a_literal_reaches_a_device_whose_copy_is_guarded(profile):
    device = opshim.emulate(profile)
    with opshim.patch(report=False):
        assert torch.tensor([1.0, 2.0], device=device).tolist() == [1, 2]


def test_the_report_stays_small_however_many_shapes_it_sees(device):
    def size_after(shapes):
        with opshim.patch(report=False) as session:
            for n in range(1000, 1000 + shapes):
                torch.rand(n).to(device).erfinv()
        return len(session.report.to_json())

    assert size_after(600) < size_after(10) + 100


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"routes": ("gpu",)}, "no route 'gpu'"),
        ({"force": {"aten::erfinvv": "cpu"}}, "did you mean aten::erfinv"),
        ({"force": {"aten::mm": "fast"}}, "no route 'fast'"),
        ({"force": ["aten::mm"]}, "force must be a dict"),
        ({"report": "report.pdf"}, "cannot tell a format"),
        ({"report": f"{__file__}/report.json"}, "cannot write"),
        ({"faults": "nowhere.json"}, "nowhere.json"),
        ({"float64": "keep"}, "'cpu' or 'downcast'"),
        ({"trace": "no"}, "True or False"),
    ],
)
def test_bad_keywords_are_refused_before_the_block_runs(keywords, message):
    with pytest.raises(opshim.InputError, match=message), opshim.patch(**keywords):
        pytest.fail("the block ran")


def test_a_task_stays_traced_when_an_earlier_one_leaves_its_patch(device):
    async def task(pauses):
        with opshim.patch(report=False) as session:
            for _ in range(pauses):
                await asyncio.sleep(0)
            torch.ones(2).to(device).neg()
        return session.report

    async def both():
        return await asyncio.gather(task(1), task(3))

    assert rows(asyncio.run(both())[1], op="aten::neg", status="native")


def test_a_decorated_generator_can_end_on_another_thread(device):
    before, values = registered("PrivateUse1"), []

    @opshim.patch(report=False)
    def stream():
        for _ in range(2):
            yield torch.zeros(1).to(device).erfinv().item()

    items = stream()
    first = threading.Thread(target=lambda: values.append(next(items)))
    first.start()
    first.join()
    assert [*values, *items] == [0, 0]
    assert registered("PrivateUse1") == before


def test_threads_that_leave_out_of_order_leave_no_mode_flag_behind(device):
    entered, left = threading.Event(), threading.Event()

    def outlive():
        with opshim.patch(report=False):
            entered.set()
            left.wait()

    with opshim.patch(report=False):
        (thread := threading.Thread(target=outlive)).start()
        entered.wait()
    left.set()
    thread.join()
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


@pytest.mark.filterwarnings("ignore")
def test_a_higher_order_op_runs_under_the_mode(device):
    x = torch.rand(3)
    with opshim.patch(report=False):
        for y in (x, x.to(device)):
            result = torch.cond(y.sum() > 0, lambda t: t.erfinv(), lambda t: t.neg(), (y,))
            assert_close(result.cpu(), x.erfinv())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_group_norm_of_large_channels_last_input_where_torch_composes_it(dtype):
    device, norm = opshim.emulate("bare"), nn.functional.group_norm
    x = (torch.randn(2, 4, 3, 3) * 1000).to(dtype, memory_format=torch.channels_last)
    with opshim.patch(report=False, trace=False):
        assert_close(norm(x.to(device), 2).cpu(), norm(x.float(), 2).to(dtype))


def test_a_factory_that_is_given_a_device_tensor_can_name_the_cpu(device):
    x = torch.ones(2).to(device)
    with opshim.patch(report=False):
        assert torch.ones_like(x, device="cpu").is_cpu and x.new_zeros(2, device="cpu").is_cpu
