"""The `slow` rules of the ocl profile, on the stand-in backend. Run in a process of their own."""

import io
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

import opshim
from opshim._torch.arguments import map_tensors
from opshim._torch.dispatcher import IMPLICIT, composite_kernel, has_kernel
from opshim.backends import live
from opshim.backends.profile import load_profile
from opshim.impls import opencl
from opshim.impls.opencl.interop import dlprim
from opshim.report import Report

aten = torch.ops.aten
LARGE = 64
native_calls = Counter()


def apply_rules_to_small_calls(device, platform=None):
    """Make the shipped rules hold on this machine's platform, from `LARGE` elements on."""
    backend = live.backend_of(device)
    rules = [
        replace(
            rule,
            platforms=(platform or opencl.shared_platform(device),),
            when=tuple(replace(c, min_numel=c.min_numel and LARGE) for c in rule.when),
        )
        for rule in load_profile("ocl").slow
    ]
    backend.profile = replace(backend.profile, slow=tuple(rules))


def counted(op):
    def kernel(*args):
        native_calls[op] += 1
        if has_kernel(op.name(), IMPLICIT):
            return composite_kernel(op)(*args)
        return op(*map_tensors(torch.Tensor.cpu, args)).to(args[0].device)

    return kernel


@pytest.fixture(scope="module")
def backend():
    from tests.cli import foreign_backend

    kernels = foreign_backend.kernels
    for op in (aten.mm.default, aten.addmm.default):
        kernels.register(op.name(), "PrivateUse1", counted(op))
    kernels.register("aten::linear", "AutogradPrivateUse1", counted(aten.linear.default))
    known = live.backend_of(foreign_backend.device)
    known.profile = replace(known.profile, faults=())
    return foreign_backend


@pytest.fixture
def device(backend):
    apply_rules_to_small_calls(backend.device)
    native_calls.clear()
    torch.manual_seed(0)
    return backend.device


def taken(report):
    return {row.op: (row.status, row.route) for row in report.ops if row.is_for_speed}


def multiply(device, side, dtype=torch.float32, **options):
    a, b = torch.randn(2, side, side, dtype=dtype)
    left, right = a.to(device), b.to(device)
    with opshim.patch(report=False, **options) as session:
        product = left @ right
    torch.testing.assert_close(product.cpu(), a @ b)
    return session.report


@pytest.mark.parametrize("trace", [True, False])
def test_a_large_product_is_taken_and_is_no_gap(device, trace):
    report = multiply(device, 8, trace=trace)
    assert not native_calls
    for each in (report, Report.from_dict(report.to_dict())):
        assert taken(each) == {"aten::mm": ("native", "opencl")}
        assert not each.gaps
        assert each.native_share == (1 if trace else None)
    text = io.StringIO()
    report.show(text)
    assert "Taken for speed" in text.getvalue()
    assert "The backend served" not in text.getvalue()


@pytest.mark.parametrize(
    "options",
    [
        {"side": 7},
        {"dtype": torch.float64},
        {"force": {"aten::mm": "native"}},
        {"routes": ("decomposition", "cpu")},
        {"faults": False},
    ],
    ids=str,
)
def test_other_calls_stay_with_the_backend(device, options):
    with opshim.patch(report=False):  # Its guards are in place for the inner patch too.
        report = multiply(device, **{"side": 8} | options)
    assert native_calls == {aten.mm.default: 1}
    assert not taken(report)


def test_a_rule_holds_only_on_its_platforms(device):
    apply_rules_to_small_calls(device, "Another platform")
    assert not taken(multiply(device, 8))


def test_a_forced_call_is_still_a_gap(device):
    report = multiply(device, 8, force={"aten::mm": "opencl"})
    assert [(row.op, row.reason) for row in report.gaps] == [("aten::mm", "forced")]


def test_a_declined_call_gets_the_backends_own_error(device):
    x = torch.ones(8, 9).to(device)
    with opshim.patch(report=False), pytest.raises(RuntimeError, match="cannot be multiplied"):
        x @ x
    assert native_calls


@pytest.mark.parametrize("options", [{}, {"trace": False}, {"verify": True}], ids=str)
def test_composites_keep_their_gradients(device, options):
    def gradients(*leaves):
        x, weight, bias = (leaf.requires_grad_() for leaf in leaves)
        heads = F.linear(x, weight, bias).view(2, 2, 4, 8)
        out = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return out, *torch.autograd.grad(out, leaves, out.detach())

    with opshim.patch(report=False, **options) as session:
        for _ in range(4):  # the last ones are replayed
            hosts = torch.randn(16, 8), torch.randn(8, 8) / 3, torch.randn(8)
            results = [t.cpu() for t in gradients(*(t.to(device) for t in hosts))]
            torch.testing.assert_close(results, list(gradients(*hosts)), rtol=1e-4, atol=1e-4)
    assert not native_calls
    rows = taken(session.report)
    assert rows["aten::linear"] == ("native", "decomposition")
    assert rows["aten::scaled_dot_product_attention"] == ("native", "opencl")
    assert not any("flash" in row.op for row in session.report.ops)


def test_a_repeated_call_needs_no_stand_ins_and_still_waits(device, monkeypatch):
    with opshim.patch(report=False, trace=False):
        for turn in range(5):
            if turn == 2:
                monkeypatch.delattr(dlprim, "_run_on_meta_tensors")
            hosts = [torch.rand(3), torch.rand(2, 5)]
            tensors = [t.to(device).add_(1) for t in hosts]
            versions = [t._version for t in tensors]
            torch._foreach_mul_(tensors, turn + 0.5)
            assert all(t._version > v for t, v in zip(tensors, versions, strict=True))
            roots = [t.cpu() for t in torch._foreach_sqrt(tensors)]
            torch.testing.assert_close(roots, [((t + 1) * (turn + 0.5)).sqrt() for t in hosts])


def test_a_list_that_one_launch_cannot_take_is_updated_once(device):
    hosts = [torch.rand(3), torch.rand(3, dtype=torch.complex64)]
    with opshim.patch(report=False):
        for _ in range(4):
            tensors = [t.to(device) for t in hosts]
            torch._foreach_mul_(tensors, 2)
            torch.testing.assert_close([t.cpu() for t in tensors], [2 * t for t in hosts])
