"""Every decomposition against the CPU's kernel. A new one is found and tested with no edit here."""

import math

import pytest
import torch

from opshim._base.errors import Declined
from opshim._torch.dispatcher import IMPLICIT, has_kernel
from opshim._torch.ops import lookup
from opshim.conformance import exercises, reasons, samples, shadow
from opshim.conformance.results import Plan
from opshim.impls import decompositions, variants
from opshim.impls.decompositions import borrowed, registry
from tests.support import require

# The CPU never calls these. They are tested below, or in the emulated and builtin suites.
ONLY_ON_DEVICES = {
    *exercises.without_cpu_kernel(),
    "aten::convolution_overrideable",
    "aten::convolution_backward_overrideable",
}


def check(plan, watcher=None):
    require("expecttest")
    # With special values, the CPU's own kernel for this one crashes the process.
    chosen = [each for each in samples.select(plan) if not (plan.special and "grid_" in each[0])]
    checker = shadow.DecompositionChecker(plan, watcher)
    outcomes = [checker.check(*each) for each in chosen]
    unexplained = [o for o in outcomes if o.bad and not reasons.explain(o, plan)]
    assert not unexplained, "\n".join(f"{o.key}: {o.failures[0]}" for o in unexplained)
    return outcomes


def test_each_decomposition_is_reached_and_matches_the_cpu():
    watcher = shadow.Shadow()
    forms = ["value", "grad", "errors"]
    check(
        Plan(
            device="cpu",
            decompositions=True,
            forms=forms,
            layouts=["given"],
            samples=5,
            largest=3000,
        ),
        watcher,
    )
    with watcher:
        exercises.run_all()
    assert not watcher.problems
    written = {name for name in registry.own() if lookup(name) and not has_kernel(name, IMPLICIT)}
    written |= {op.name() for op in borrowed.listed() if has_kernel(op.name(), "CPU")}
    assert written - watcher.served - ONLY_ON_DEVICES == set()


@pytest.mark.parametrize("special", [False, True])
def test_a_seeded_slice_in_other_dtypes_and_layouts(special):
    dtypes = [
        "float32",
        "float16",
        "bfloat16",
        *([] if special else ["int64", "bool", "complex64"]),
    ]
    sizes = {"slice": 150, "samples": 2, "largest": 1000}
    plan = Plan(
        device="cpu",
        decompositions=True,
        dtypes=dtypes,
        layouts=["strided"],
        special=special,
        **sizes,
    )
    assert any(outcome.status == "passed" for outcome in check(plan))


def test_a_wrong_decomposition_is_caught(monkeypatch):
    monkeypatch.setattr(decompositions, "find", lambda op: [torch.floor] * ("trunc" in op.name()))
    with shadow.Shadow() as watcher:
        torch.tensor([-1.5]).trunc()
    assert watcher.problems == [
        ("wrong", "aten::trunc: result 0: -2.0, not -1.0, at [0] (1 of 1 differ)")
    ]


def sweep(low, high):
    return torch.logspace(math.log10(low), math.log10(high), 4001)


EDGES = torch.tensor([0.0, -0.0, 1, -1, 2, -2, math.inf, -math.inf, math.nan])
NEAR_ONE = 1 - sweep(1e-7, 0.9)
NEGATIVE = -torch.linspace(0.003, 40, 4001)


@pytest.mark.parametrize(
    ("name", "settings", "points", "absolute"),
    [
        ("erfinv", (), [sweep(1e-30, 0.9), NEAR_ONE, -NEAR_ONE], 0),
        ("lgamma", (), [sweep(1e-30, 1e38), NEAR_ONE, 1 + NEAR_ONE, sweep(1, 10)], 0),
        # A sum of terms of both signs is only absolutely accurate near its zeros, on the CPU too.
        ("lgamma", (), [NEGATIVE], 1e-6),
        ("digamma", (), [sweep(1e-30, 1e38), NEGATIVE], 1e-6),
        ("polygamma", (1,), [sweep(1e-15, 1e30)], 0),
    ],
)
def test_special_functions_keep_their_digits_over_the_whole_range(name, settings, points, absolute):
    op = lookup(f"aten::{name}")
    x = torch.cat([*points, EDGES[EDGES > 0] if settings else EDGES])
    found = decompositions.find(op)[0](*settings, x)
    exact = op(*settings, x.double()).float()
    torch.testing.assert_close(found, exact, rtol=1.3e-6, atol=absolute, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("cumprod", (torch.tensor([1e30, 1e-25, 1e-25]), 0)),
        ("binary_cross_entropy", (torch.tensor([1.5]), torch.tensor([1.0]))),
        ("index_add", (torch.zeros(3), 0, torch.tensor([-1]), torch.ones(1))),
        ("take", (torch.zeros(3), torch.tensor([3]))),
        ("normal.Tensor_Tensor", (torch.zeros(1), -torch.ones(1))),
        ("fmod.Tensor", (torch.tensor([True]), torch.tensor([True]))),
    ],
)
def test_what_only_the_cpu_gets_right_or_refuses_is_left_to_it(name, args):
    for function in decompositions.find(lookup(f"aten::{name}")):
        with pytest.raises(Declined):
            function(*args)


@pytest.mark.parametrize("name", ["std.correction", "var.correction"])
def test_moments_of_very_large_very_small_and_offset_values(name):
    x = torch.randn(5, 200) * torch.tensor([[1e30], [1e18], [1e-15], [1e-30], [1]])
    x[4] += 1e6
    op = lookup(f"aten::{name}")
    found = decompositions.find(op)[0](x, [1])
    torch.testing.assert_close(found, op(x.double(), [1]).float(), rtol=1.3e-6, atol=0)


@pytest.mark.parametrize("shapes", [((4,), (4,)), ((4,), (2, 4, 3)), ((5, 1, 2, 4), (3, 4, 2))])
def test_the_gradients_of_a_backends_own_matmul_and_linear(shapes):
    a, b, weight, bias = (torch.randn(s, requires_grad=True) for s in (*shapes, (3, 4), (3,)))

    def compare(name, result, leaves, arrange):
        grad = torch.randn_like(result)
        with torch.no_grad():
            found = decompositions.find(lookup(name))[0](*arrange(grad), [True] * len(leaves))
        torch.testing.assert_close(found, torch.autograd.grad(result, leaves, grad))

    compare("aten::matmul_backward", a @ b, (a, b), lambda grad: (grad, a, b))
    y = torch.nn.functional.linear(a, weight, bias)
    compare("aten::linear_backward", y, (a, weight, bias), lambda grad: (a, grad, weight))


def test_a_derived_out_form_leaves_overlap_to_the_cpu():
    x = torch.arange(6.0)
    trunc_out = variants.adapt(lookup("aten::trunc.out"), torch.trunc)
    with pytest.raises(Declined, match="write over"):
        trunc_out(x[1:], out=x[:-1])
    assert trunc_out(x[:3], out=x[3:]).tolist() == [0, 1, 2]
