"""Compiled code gives what eager code does, and the report still sees all of it."""

import gc
import threading
import warnings
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import opshim
from opshim.impls.opencl.fusion import emission
from opshim.impls.opencl.runtime import api
from tests.opencl.compiled.support import (
    CALLS,
    assert_as_eager,
    below,
    launches_of,
    normal,
    observed,
)
from tests.opencl.parity import as_on_a_gpu


def chain(x):
    return (x * 2 + 1).relu()


def rows_of(session, name):
    return {(r.status, r.route): r.calls for r in session.report.ops if r.op.startswith(name)}


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "max-autotune"},
        {"backend": "opshim", "mode": "reduce-overhead"},
        {"fullgraph": True, "dynamic": True},
    ],
    ids=str,
)
def test_a_chain_is_one_launch_however_it_is_asked_for(device, options, trace):
    x = torch.randn(3, 5)
    with opshim.patch(trace=trace, report=False):
        compiled = torch.compile(chain, **options)
        for _ in range(CALLS):
            found, launches = launches_of(compiled, x.to(device))
            torch.testing.assert_close(found.cpu(), chain(x))
    assert launches == 1


def test_the_named_backend_needs_no_patch_and_leaves_the_kernels_uncompiled(device):
    def broken(x):
        places = (x > 0).nonzero()  # A graph break, after which Python kernels are called.
        return chain(x) + len(places)

    before = torch._dynamo.utils.counters["frames"]["total"]
    assert_as_eager(device, broken, normal(7, grad=False), backend="opshim", calls=1)
    assert torch._dynamo.utils.counters["frames"]["total"] - before == 2


def test_the_report_counts_the_ops_of_each_replay(device, session):
    compiled, x = torch.compile(chain), torch.randn(3, 5).to(device)
    for _ in range(5):
        compiled(x)
    assert rows_of(session, "aten::relu") == {("native", "opencl"): 5}


def test_random_numbers_are_eagers(device, session):
    def noisy(x):
        torch.rand_like(x), F.dropout(x)  # Unused, but they move the generator on.
        return F.dropout(x + torch.randn_like(x), 0.3) * torch.rand(5, device=x.device), torch.rand(
            2
        )

    assert_as_eager(device, noisy, normal(3, 5))
    with torch.no_grad():
        assert_as_eager(device, noisy, normal(3, 5))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_numbers_again(device, session, reentrant):
    def block(x):
        return F.dropout(x.sin(), 0.5).cos()

    def model(x):
        return checkpoint(block, checkpoint(block, x, use_reentrant=reentrant), use_reentrant=False)

    def gradient(run, x):
        torch.manual_seed(1)
        run(x := x.to(device).requires_grad_()).sum().backward()
        return x.grad.cpu()

    compiled = torch.compile(model)
    for x in torch.randn(CALLS, 3, 5):
        torch.testing.assert_close(gradient(compiled, x), gradient(model, x))


def test_writes_reach_inputs_and_their_views(device, session):
    def writes(x, y):
        before = x.clone()
        x[1:] += x[:-1].clone()
        y.t().mul_(x.sum())
        return before, x[0], x + y

    assert_as_eager(device, writes, normal(4, 4, grad=False), normal(4, 4, grad=False))


def test_a_plan_follows_aliasing_offsets_and_numbers(device, session):
    def update(target, source, rate):
        return target.add_(source * rate).sum()

    compiled, base = torch.compile(update), torch.randn(12)
    ours = base.to(device)
    for start, other, rate in [(0, 4, 2)] * 3 + [(4, 8, 2), (8, 0, 0.5), (8, 0, -1.0)] * 3:
        found = compiled(ours[start : start + 4], ours[other : other + 4], rate)
        expected = update(base[start : start + 4], base[other : other + 4], rate)
        torch.testing.assert_close([found.cpu(), ours.cpu()], [expected, base])


@pytest.mark.parametrize("starts", [(4, 4, 1), (1, 4, 1)], ids=["later", "at once"])
def test_a_write_is_seen_through_another_input(device, session, starts):
    def update(target, other):
        target.mul_(2)
        return other + 1

    compiled, base = torch.compile(update), torch.randn(8)
    ours = base.to(device)
    with pytest.warns(match="shares memory"):
        for start in starts:
            found = compiled(ours[:4], ours[start : start + 4])
            torch.testing.assert_close(found.cpu(), update(base[:4], base[start : start + 4]))


def test_results_are_fresh_and_memory_is_given_back(device, session):
    compiled = torch.compile(lambda x: (x.exp().cumsum(0) * 2, x.clone()))
    inputs = torch.randn(4, 9)
    moved = [x.to(device) for x in inputs]
    gc.collect()
    idle = torch.opencl.memory_allocated()
    kept = [compiled(x) for x in moved]
    kept[-1][1].zero_()
    torch.testing.assert_close([x.cpu() for x, _ in kept], list(inputs.exp().cumsum(1) * 2))
    torch.testing.assert_close(moved[-1].cpu(), inputs[-1])
    del kept
    gc.collect()
    assert torch.opencl.memory_allocated() == idle
    torch.opencl.empty_cache()
    torch.testing.assert_close(compiled(moved[0])[0].cpu(), inputs[0].exp().cumsum(0) * 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_values_that_skip_memory_are_rounded_as_in_eager(device, session, dtype):
    def mixed(x, counts):
        low = (x.to(dtype) * 3).t().clone()
        return low + low.t().t() * 257, ((x.to(dtype) == x) & (counts // 2 > 1)).to(
            torch.int8
        ) - 2**7 + 1

    assert_as_eager(device, mixed, normal(4, 6, grad=False), below(9, 4, 6))


def test_strides_that_an_op_sees_are_eagers(device, session):
    def framed(x):
        windows = (x.t() * 2).as_strided((3, 2), (2, 1), 1)
        return windows + 1, torch.view_as_complex((x * 3).reshape(-1, 2)).conj() * 1j

    assert_as_eager(device, framed, normal(3, 4))


def test_a_result_may_be_written_to(device, session):
    compiled = torch.compile(lambda x: x.sin().t().reshape(-1))
    for x in torch.randn(CALLS, 3, 5, requires_grad=True):
        (found,) = torch.autograd.grad(compiled(x.to(device)).mul_(2).sum(), x)
        torch.testing.assert_close(found, 2 * x.cos())


def test_a_write_to_one_result_reaches_the_gradient_of_its_alias(device, session):
    def views(x):
        flat = (x * 2).t().flatten()
        return flat, flat[None], flat[1:]

    x = torch.randn(3, 5).to(device).requires_grad_()
    _, whole, part = torch.compile(views)(x)
    whole.mul_(3)
    assert torch.autograd.grad(part.sum(), x)[0].flatten().tolist() == [0] + [6] * 14


def test_a_result_that_views_an_input_or_a_convolution_stays_a_view(device, session):
    def views(x, weight):
        y = F.conv2d(x, weight)  # Its fake is contiguous, and the kernel's result channels-last.
        return x[1:], y, y.flatten(1)[1:], y.reshape(-1)

    compiled, weight = torch.compile(views), torch.randn(4, 4, 1, 1)
    for x in torch.randn(CALLS, 3, 2, 2, 4).movedim(4, 2):
        part, y, *flat = compiled((moved := x.to(device))[1:], weight.to(device))
        expected = views(x[1:], weight)[1:]
        torch.testing.assert_close([each.cpu() for each in (y, *flat)], list(expected))
        assert part.data_ptr() == moved[2:].data_ptr()


def test_backward_may_run_twice(device, session):
    compiled = torch.compile(lambda x: x.sin().sin().sum())
    x = torch.randn(5).to(device).requires_grad_()
    (once,) = torch.autograd.grad(compiled(x), x)
    loss = compiled(x)
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(x.grad.cpu(), 2 * once.cpu())


def test_an_index_error_in_a_replay_reaches_its_thread(device, session):
    compiled, table = (
        torch.compile(lambda w, i: F.embedding(i + 1, w) * 2),
        torch.randn(4, 3).to(device),
    )
    errors = []

    def look_up(index):
        try:
            compiled(table, torch.tensor([0, index]).to(device)).cpu()
        except IndexError as error:
            errors.append(str(error))

    for index in (1, 2, 3, 1):
        look_up(index)
    (thread := threading.Thread(target=look_up, args=(8,))).start()
    thread.join()
    assert ["index 4 is out" in errors[0], "index 9 is out" in errors[1], len(errors)] == [
        True,
        True,
        2,
    ]


def test_an_op_with_no_kernel_takes_its_route_at_every_call(device, session):
    def spectral(x):
        return chain(torch.linalg.eigvalsh(x @ x.t()))

    x = torch.randn(3, 3)
    compiled = torch.compile(spectral)
    for _ in range(4):
        found, _ = launches_of(compiled, x.to(device))
        torch.testing.assert_close(found.cpu(), spectral(x))
    assert rows_of(session, "aten::_linalg_eigh") == {("missing", "cpu"): 4}


def test_a_later_patch_can_force_an_op_of_a_recorded_graph(device):
    compiled, x = torch.compile(chain), torch.randn(3, 5).to(device)
    for force, route in (({}, "opencl"), ({"aten::relu": "cpu"}, "cpu"), ({}, "opencl")):
        with opshim.patch(force=force, report=False) as session:
            for _ in range(CALLS):
                torch.testing.assert_close(compiled(x).cpu(), chain(x.cpu()))
        assert rows_of(session, "aten::relu") == {("native", route): CALLS}


def test_a_custom_op_runs_its_python_at_every_call(device, session):
    calls = []

    @torch.library.custom_op("opshim_test::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x * len(calls)

    counted.register_fake(torch.empty_like)
    compiled = torch.compile(lambda x: counted(x + 1) + 1)
    assert [compiled(torch.ones(1).to(device)).item() for _ in range(4)] == [3, 5, 7, 9]


@pytest.mark.parametrize("planted", [False, True])
def test_verify_checks_the_fused_kernels(device, monkeypatch, planted):
    def step(x, total):
        total += chain(x)
        return F.dropout(total * 2, 0.5)

    if planted:
        monkeypatch.setattr(emission, "_rounded", lambda value, dtype: f"{value} + 1")
    with opshim.patch(verify=True, report=False) as session:
        compiled, eager = assert_as_eager(device, step, *[normal(3, 5, grad=False)] * 2, calls=5)
    assert rows_of(session, "opshim::compiled") == ({("wrong", "opencl"): 1} if planted else {})
    assert planted or compiled < eager


def test_a_new_length_builds_no_program(device, session):
    layer = nn.Sequential(nn.LayerNorm(8), nn.GELU(), nn.Dropout()).to(device)
    compiled = torch.compile(lambda x: (layer(x) * x).sum(2).tanh())

    def train(length):
        for _ in range(CALLS):
            _, launches = launches_of(
                lambda x: compiled(x).sum().backward(), torch.randn(2, length, 8).to(device)
            )
        return launches, len(api.current().programs)

    assert len({train(length) for length in (5, 12, 7, 16)}) == 1


def test_fused_folds_and_vectors_on_a_gpus_paths(device, session):
    def block(x, weight):
        normed = F.layer_norm(x + x.roll(1, 0), [96], weight).relu()
        return normed * torch.rsqrt(normed.square().mean(1, keepdim=True) + 1e-5)

    with as_on_a_gpu():
        compiled, eager = assert_as_eager(
            device, block, normal(172, 96, grad=False), normal(96, grad=False)
        )
    assert compiled < eager - 4


def test_what_fails_to_compile_runs_eagerly_with_one_line(device, session):
    def branching(x):
        return x + 1 if x.sum() > 0 else x - 1

    compiled = torch.compile(branching, fullgraph=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [compiled(torch.tensor([v]).to(device)).item() for v in (1.0, -1.0, 2.0)] == [
            2,
            -2,
            3,
        ]
    (line,) = [str(each.message) for each in caught if "torch.compile" in str(each.message)]
    assert line.startswith("torch.compile failed on branching, so it runs eagerly: ")
    assert "\n" not in line and "branching" in line.partition("eagerly")[2]


def test_the_users_own_mistake_raises_as_in_eager(device, session):
    with (
        pytest.warns(match="runs eagerly"),
        pytest.raises(RuntimeError, match="must match the size"),
    ):
        torch.compile(lambda x: x + x[1:])(torch.ones(4).to(device))


def test_code_on_the_cpu_is_left_to_inductor(device, session, monkeypatch):
    import torch._inductor.compile_fx

    graphs = []
    monkeypatch.setattr(
        torch._inductor.compile_fx,
        "compile_fx",
        lambda graph, *_, **__: graphs.append(graph) or graph,
    )
    compiled, x = torch.compile(chain), torch.randn(3, 5)
    torch.testing.assert_close(compiled(x.to(device)).cpu(), compiled(x))
    assert len(graphs) == 1


class _Critic(nn.Module):
    """Its second graph takes both a tensor and one that was made from it."""

    def __init__(self, first):
        super().__init__()
        self.layers = nn.Sequential(first, nn.BatchNorm1d(5), nn.Tanh(), nn.Dropout(0.3))
        self.last = nn.Linear(5, 1)

    def forward(self, x):
        hidden = self.layers(x)
        doubled = hidden * hidden.detach()
        torch._dynamo.graph_break()
        return self.last(hidden.sin() * doubled)


@pytest.mark.parametrize(
    ("first", "is_cast"),
    [
        (lambda: nn.Linear(4, 5), False),
        (lambda: nn.Linear(4, 5), True),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 5)), False),
    ],
    ids=["plain", "autocast", "a buffer that is read and written"],
)
def test_a_gradient_penalty(device, session, first, is_cast):
    def train(compiles):
        torch.manual_seed(0)
        critic, found = _Critic(first()).to(device), []
        run = torch.compile(critic) if compiles else critic
        for _ in range(CALLS):
            x = torch.randn(6, 4).to(device).requires_grad_()
            critic.layers[0].zero_grad()
            for buffer in critic.layers[0].buffers():
                buffer.normal_()  # Far from converged, so that one iteration more would show.
            with torch.autocast(device.type, torch.bfloat16, is_cast):
                score = run(x).float().square().sum()
            (slope,) = torch.autograd.grad(score, x, create_graph=True)
            found += [slope, *torch.autograd.grad(slope.square().sum(), x, retain_graph=True)]
            found += torch.autograd.grad(score, critic.last.weight)
        return [x.detach().cpu() for x in (*found, *critic.buffers())] + [torch.get_rng_state()]

    found, expected = train(True), train(False)
    if is_cast:
        # The slopes alone: a second pass rounds two paths that eager mode adds up first.
        found, expected = found[: 3 * CALLS : 3], expected[: 3 * CALLS : 3]
    torch.testing.assert_close(found, expected)


def test_an_ordinary_backward_pass_lets_go_of_the_inputs(device, session):
    weight, x = torch.ones(3).to(device).requires_grad_(), torch.ones(3).to(device)
    loss, held = torch.compile(lambda a, b: (a + b).sin().sum())(x, weight), weakref.ref(x)
    del x
    loss.backward()
    gc.collect()
    assert held() is None


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_a_result_that_views_a_written_input(device, session, grad, dynamic):
    """The new value is laid out as the transposed view is, and so not as the input."""

    def write(x, mask):
        turned = x.transpose(0, 2)
        turned.masked_fill_(mask, -1.5)
        return turned, turned[1:, 0], x[2:]

    compiled = torch.compile(write, dynamic=dynamic)

    def use(run, leaf, mask):
        x = leaf * 2
        views = run(x, mask)
        views[-1].mul_(3)
        return x, *views

    makers = normal(4, 2, 3, grad=grad), lambda: torch.rand(3, 1, 4) > 0.5
    for seed in range(CALLS):
        inputs = [
            (x := make()).detach().to(device).requires_grad_(x.requires_grad) for make in makers
        ]
        found, expected = (observed(partial(use, run), inputs, seed) for run in (compiled, write))
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("is_divided", [False, True])
def test_a_view_of_a_detached_result_may_be_written_to(device, session, is_divided):
    def views(x):
        y = x * 2
        on_cpu = x.detach().cpu() if is_divided else None  # It ends a segment.
        return y, y.detach().view(-1), y.detach()[1], on_cpu

    compiled = torch.compile(views)
    for x in torch.randn(CALLS, 2, 3):
        y, flat, row, _ = compiled(x.to(device).requires_grad_())
        flat[1:].add_(1)
        row.mul_(3)
        expected = views(x)
        expected[1][1:].add_(1)
        expected[2].mul_(3)
        torch.testing.assert_close(y.detach().cpu(), expected[0])


def test_a_view_has_its_own_gradient_beside_a_narrower_one(device, session):
    def views(x):
        first = (y := x * 2).unbind()[0]
        uploaded = torch.arange(2).to(device)  # It ends a segment.
        return first.expand(2), uploaded, y, first, y.squeeze()

    compiled = torch.compile(views)
    for x in torch.randn(CALLS + 1, 4):
        whole = compiled(x := x.to(device).requires_grad_())[-1]
        assert torch.autograd.grad(whole.sum(), x)[0].tolist() == [2] * 4


def test_a_returned_input_does_not_replace_another_result(device, session):
    def write(x, buffer):
        x.div_(0.5)
        buffer[...] = 3
        return x.sum(), buffer.contiguous()

    x, buffer = torch.ones(3).to(device).requires_grad_(), torch.zeros(2).to(device)
    with pytest.warns(UserWarning, match="runs eagerly.*another's place"):
        total, same = torch.compile(write)(y := x * 2, buffer)
    assert (total.item(), y.tolist(), same.tolist()) == (12, [4] * 3, [3] * 2)


@pytest.mark.parametrize("alias", [torch.detach, lambda x: x.data, lambda x: x.detach()[:]])
def test_a_detached_input_takes_the_gradient_of_what_is_written_to_it(device, session, alias):
    x, w = (torch.ones(3).to(device).requires_grad_() for _ in range(2))
    with pytest.warns(UserWarning, match="runs eagerly.*detached"):
        torch.compile(lambda y: alias(y).add_(w))(x * 2).sum().backward()
    assert x.grad is None and w.grad.tolist() == [1] * 3


def test_a_write_through_unfold_runs_eagerly(device, session):
    def write(x):
        x.unfold(0, 2, 3).mul_(2)
        return x + 1

    with pytest.warns(UserWarning, match="runs eagerly.*unfold"):
        assert_as_eager(device, write, normal(7, grad=False))
