"""MPS's reported faults: each rule diverts the call that was reported, and leaves its neighbour."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opshim
from opshim._torch.arguments import map_tensors
from opshim.backends.faults import matches, rules_for
from opshim.backends.profile import load_profile
from tests.support import require, rows, run_python, train

aten = torch.ops.aten
PROFILE = load_profile("mps")
ALWAYS = [replace(fault, torch_versions="", macos_versions="") for fault in PROFILE.faults]


def make(d, *shape, dtype=torch.float32):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))
    return (values if dtype.is_floating_point else values * 9).to(dtype).to(d)


def gradient(function, x):
    y = function(x.requires_grad_())
    return torch.autograd.grad(y, x, make(x.device, *y.shape))[0]


def turned(d, bad, dtype=torch.float32):
    x = make(d, 4, 4, dtype=dtype)
    return x.t() if bad else x


def image(d, bad):
    return make(d, 2, 3, 3, 3).permute(0, 3, 1, 2) if bad else make(d, 2, 3, 3, 3)


def flags(d, bad):
    return torch.zeros(8, dtype=torch.bool).to(d)[1 if bad else 4 :]


def index(d):
    return torch.tensor([0, 2]).to(d)


def matrices(d):
    return make(d, 2, 3, 3) + 5 * torch.eye(3).to(d)


def far(function):
    return lambda d, bad: function(make(d, 3, 2, 1, 2, 2), 0 if bad else 1)


def lstm(d, bad, training=True):
    torch.manual_seed(0)
    # A dropout of 1 draws no random mask.
    module = nn.LSTM(3, 3, 2, dropout=float(bad)).to(d).train(training)
    return gradient(lambda x: module(x)[0], make(d, 4, 2, 3))


def norm_weights(d, bad):
    x, weight = make(d, 2, 4).requires_grad_(not bad), make(d, 4).requires_grad_()
    F.layer_norm(x, [4], weight).square().sum().backward()
    return weight.grad


#: By the number of the report: a call that meets the fault if `bad`, and else just misses it.
CASES = {
    142836: lambda d, bad: F.conv1d(make(d, 1, 1, 2), make(d, 65536 + bad, 1, 1)),
    192212: lambda d, bad: F.conv2d(image(d, False), make(d, 2, 3, 1 + bad, 2, 2)[:, :, 0]),
    107694: lambda d, bad: turned(d, bad).masked_fill_(make(d, 4, 4) > 0, 1),
    176159: lambda d, bad: turned(d, bad).index_add_(0, index(d), make(d, 2, 4)),
    193385: lambda d, bad: torch.mm(*[make(d, 4, 4)] * 2, out=make(d, 2, 4, 4)[int(bad)]),
    104832: lambda d, bad: torch.mm(*[make(d, 4, 4)] * 2, out=turned(d, bad)),
    146085: lambda d, bad: turned(d, bad, torch.int32).bitwise_and_(make(d, 4, dtype=torch.int32)),
    139006: lambda d, bad: gradient(F.silu, turned(d, bad)),
    131736: lambda d, bad: gradient(F.softplus, turned(d, bad)),
    124834: lambda d, bad: F.elu(turned(d, bad)),
    189961: lambda d, bad: torch.zeros(8)[::2].copy_(make(d, 4, 1 + bad)[:, 0]),
    183631: lambda d, bad: flags(d, bad).fill_(True)._base,
    195074: lambda d, bad: flags(d, bad).scatter_add_(0, index(d), index(d) > -1)._base,
    187117: lambda d, bad: make(d, 3) / torch.tensor([9.0, 2.0])[int(bad)],
    143933: lambda d, bad: torch.fmax(make(d, 3), torch.tensor(0.3).to("cpu" if bad else d)),
    190064: lambda d, bad: gradient(nn.AdaptiveMaxPool2d(4), make(d, 1, 2, 8 - bad, 8)),
    96056: lambda d, bad: gradient(nn.AdaptiveAvgPool2d(4), make(d, 1, 2, 2 + bad, 2)),
    161011: lambda d, bad: F.avg_pool2d(make(d, 1, 1, 5, 5), 2, ceil_mode=bad),
    179608: lambda d, bad: F.avg_pool1d(make(d, 1, 1, 16383 + bad), 2),
    175190: lambda d, bad: gradient(nn.AvgPool2d(2), image(d, bad)),
    194922: lambda d, bad: F.pad(make(d, 1, 1, 2, 256, 255 + bad), (0, 0, 0, 0, 2, 0)),
    135447: lambda d, bad: gradient(nn.ReplicationPad1d(1), make(d, 65535 + bad, 1, 2)),
    145581: lambda d, bad: F.interpolate(image(d, False), None, 1.5 if bad else 2, "bilinear"),
    175189: lambda d, bad: gradient(nn.BatchNorm2d(3).to(d), image(d, bad)),
    133520: lambda d, bad: nn.BatchNorm1d(3).to(d)(make(d, 6, 3)[int(bad) :]),
    190491: lambda d, bad: F.layer_norm(make(d, 2, 4), [4], eps=1e-12 if bad else 1e-6),
    183825: norm_weights,
    162730: lambda d, bad: F.linear(make(d, 2, 4), turned(d, bad)),
    180776: lambda d, bad: F.linear(make(d, *[2] * (2 + bad)).half(), make(d, 2, 2).half()),
    189495: lambda d, bad: F.linear(make(d, 65536 + bad, 1, 2), make(d, 2, 2), make(d, 2)),
    187521: lambda d, bad: torch.baddbmm(*[matrices(d)] * 3, beta=0 if bad else 1),
    188808: lambda d, bad: torch.baddbmm(*[matrices(d)[: 0 if bad else 2]] * 3),
    190056: lstm,
    180744: lambda d, bad: lstm(d, bad, training=False),
    184844: far(lambda x, dim: (x.cumsum(dim), x.cumprod(dim), x.sort(dim).values)),
    154890: far(lambda x, dim: x.topk(1, dim).values),
    187016: far(lambda x, dim: x.nanmedian(dim - 5).values),
    136134: lambda d, bad: (make(d, *[2] * (4 + bad)) > 0).any(),
    136132: lambda d, bad: make(d, 2, 4, 1, 3, 1).sum(-2 if bad else 3),
    179415: lambda d, bad: make(d, 40, dtype=torch.int8).sum(dtype=torch.int8 if bad else None),
    190052: lambda d, bad: make(d, 4, dtype=torch.int64 if bad else torch.int16).abs(),
    189134: lambda d, bad: torch.linalg.solve(matrices(d), make(d, *[2] * (not bad), 3, 1)),
    165850: lambda d, bad: torch.linalg.inv(matrices(d).mT if bad else matrices(d)),
    176335: lambda d, bad: torch.linalg.solve_triangular(
        turned(d, bad), make(d, 4, 1), upper=True, unitriangular=True
    ),
}


def reported_in(number):
    return [fault for fault in ALWAYS if fault.source.endswith(f"/{number}")]


@pytest.mark.parametrize("number", CASES)
def test_a_reported_call_is_diverted_and_its_neighbour_is_not(number, tmp_path):
    path, case = tmp_path / "mps.json", CASES[number]
    replace(PROFILE, faults=tuple(reported_in(number))).save(path)
    device = opshim.emulate(path)
    for bad, trace in ((True, True), (True, False), (False, True)):
        with opshim.patch(report=False, trace=trace) as session:
            result = map_tensors(torch.Tensor.cpu, case(device, bad))
        torch.testing.assert_close(result, case("cpu", bad), atol=1e-5, rtol=1e-3)
        diverted = rows(session.report, status="failed") + rows(session.report, status="wrong")
        assert bool(diverted) == bad, session.report.ops


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def heads(queries, keys, dtype=torch.float32):
    return [meta(1, 4, length, 64, dtype=dtype) for length in (queries, keys, keys)]


ATTENTION = aten._scaled_dot_product_attention_math_for_mps.default
#: Calls that are too large to run, or that an emulated device never makes.
UNRUN = {
    197636: lambda bad: (
        aten.bmm.default,
        [meta(65536 + bad, 256, 8), meta(65536 + bad, 256, 8).mT],
    ),
    194460: lambda bad: (aten.avg_pool2d.default, [meta(32 + bad, 8192, 8192), [2, 2]]),
    153560: lambda bad: (aten.index.Tensor, [meta(2**32 + bad), [meta(1, dtype=torch.int64)]]),
    138200: lambda bad: (aten.linalg_inv_ex.default, [meta(1024 + bad, 1024 + bad)]),
    181133: lambda bad: (ATTENTION, [meta(2, 9 - bad, 3, 64).transpose(1, 2)] * 3),
    174861: lambda bad: (ATTENTION, heads(1, 1023 + bad, torch.bfloat16)),
    195910: lambda bad: (ATTENTION, [*heads(64, 64, torch.float16), None, 0.0, bad]),
    179352: lambda bad: (ATTENTION, heads(2**15, 2**15 + bad)),
}


@pytest.mark.parametrize("number", UNRUN)
@pytest.mark.parametrize("bad", [True, False])
def test_a_rule_begins_where_its_report_does(number, bad):
    op, args = UNRUN[number](bad)
    faults = rules_for(reported_in(number), None)[op]
    assert any(matches(fault, op, args, {}) for fault in faults) == bad


def test_every_rule_names_an_op_its_releases_and_its_report():
    for fault, always in zip(PROFILE.faults, ALWAYS, strict=True):
        assert rules_for([always], None), fault
        assert fault.torch_versions and fault.source.startswith(("https://", "torch/")), fault


def test_the_shipped_profile_guards_adaptive_max_pooling():
    device, x = opshim.emulate("mps"), make("cpu", 1, 2, 7, 7)
    with opshim.patch(report=False) as session:
        result = F.adaptive_max_pool2d(x.to(device), 4).cpu()
    torch.testing.assert_close(result, F.adaptive_max_pool2d(x, 4))
    assert [row.op for row in rows(session.report, status="wrong")] == ["aten::adaptive_max_pool2d"]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_are_no_gap(kind):
    def loss(model, d):
        return model(make(d, 4, 2, 3))[0].square().mean()

    device, model = opshim.emulate("mps"), kind(3, 3)
    with opshim.patch(report=False) as session:
        result = train(model, loss, device)
    torch.testing.assert_close(result, train(model, loss, "cpu"))
    assert not session.report.gaps


@pytest.mark.parametrize("training", [True, False])
def test_an_lstm_with_dropout_and_an_integer_abs_stay_on_the_device(training, tmp_path):
    def run(d):
        torch.manual_seed(0)
        model = nn.LSTM(3, 4, 3, batch_first=True, dropout=1.0, bidirectional=True).to(d)
        with torch.set_grad_enabled(training):
            output, state = model.train(training)(make(d, 2, 5, 3), (make(d, 6, 2, 4),) * 2)
        if training:
            (output.sum() + state[1].sum()).backward()
        grads = [weight.grad for weight in model.parameters()]
        found = output, state, grads, torch.tensor([-(2**33) - 7, 2**24 + 1]).to(d).abs()
        return map_tensors(torch.Tensor.cpu, found)

    replace(PROFILE, faults=tuple(ALWAYS)).save(tmp_path / "mps.json")
    device = opshim.emulate(tmp_path / "mps.json")
    with opshim.patch(report=False) as session:
        result = run(device)
    torch.testing.assert_close(result, run("cpu"))
    assert {"aten::lstm.input", "aten::abs"} <= {row.op for row in session.report.gaps}
    assert not rows(session.report, route="cpu")


def test_an_estimate_keeps_torchvisions_kernels():
    from opshim.backends.snapshot import estimate

    require("yaml")
    shipped = {name for name in PROFILE.kernels if name.startswith("torchvision::")}
    assert {"torchvision::nms", "torchvision::_roi_align_backward"} <= shipped
    assert "torchvision::_deform_conv2d_backward" not in shipped
    assert shipped <= estimate("mps").kernels


def test_mps_and_an_emulated_device_come_off_whole():
    """The stand-in is as much of a Mac as opshim looks for. tests/builtin has one with tensors."""
    done = run_python("""
import opshim, torch
library = torch.library.Library("aten", "IMPL")
library.impl("empty.memory_format", lambda size, **options: torch.empty(size), "MPS")
torch.backends.mps.is_available = lambda: True
before = torch.nn.Module._apply, torch.empty
for profile in ("directml", "mps"):
    with opshim.patch(report=False):
        opshim.emulate(profile)
    assert before == (torch.nn.Module._apply, torch.empty)
""")
    assert done.returncode == 0, done.stderr
