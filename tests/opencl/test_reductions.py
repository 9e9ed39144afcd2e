"""Reductions, scans, sorting, softmax, losses and norms on the OpenCL device."""

import math

import pytest
import torch
from torch.nn import functional as F

from opshim.impls.opencl.runtime.api import current
from tests.opencl.parity import below, cases, check, mask, normal, special

aten = torch.ops.aten
DIMS = [(0,), (1,), (2,), (0, 2), (0, 1, 2)]


def over_dims(function):
    return lambda x: [function(view, dim) for view in (x, x.mT[1:]) for dim in DIMS]


def along_each(function):
    def run(x):
        results = [function(view, dim) for view in (x, x.mT) for dim in range(x.dim())]
        return [y for r in results for y in (r if isinstance(r, tuple) else (r,))]

    return run


@cases(
    sum=(over_dims(torch.sum), normal(3, 5, 70)),
    mean=(over_dims(torch.mean), normal(3, 5, 70)),
    var=(over_dims(torch.var), normal(3, 5, 70)),
    norm=(over_dims(lambda x, d: torch.linalg.vector_norm(x, 2, d)), normal(3, 5, 7)),
    logsumexp=(over_dims(torch.logsumexp), normal(3, 5, 7)),
    max=(along_each(torch.max), normal(3, 5, 7)),
    cumsum=(along_each(torch.cumsum), normal(1, 2, 1100)),
    softmax=(along_each(torch.softmax), normal(3, 5, 70)),
    log_softmax=(along_each(torch.log_softmax), normal(3, 5, 70)),
    sort=(along_each(torch.sort), normal(1, 3, 300)),
    topk=(along_each(lambda x, d: x.topk(3, d)), normal(3, 3, 270)),
)
def test_values_and_gradients(device, case):
    check(device, *case)


@cases(
    sum=(over_dims(torch.sum), special(3, 4, 5)),
    amax=(over_dims(torch.amax), special(3, 4, 5)),
    argmin=(along_each(torch.argmin), special(3, 4, 5)),
    logsumexp=(over_dims(torch.logsumexp), special(3, 4, 5)),
    softmax=(along_each(torch.softmax), special(3, 4, 5)),
    safe_softmax=(along_each(lambda x, d: aten._safe_softmax(x, d)), special(2, 40, 2)),
    cummax=(along_each(torch.cummax), special(2, 3, 70)),
    logcumsumexp=(along_each(torch.logcumsumexp), special(2, 3, 40)),
    sort=(along_each(lambda x, d: x.sort(dim=d, descending=True, stable=True)), special(3, 4, 50)),
    median=(along_each(torch.median), special(3, 4, 9)),
    cdist=(lambda x: torch.cdist(x, x, 0), special(6, 3)),
    running_mean=(lambda x: batch_norms(x, *x.new_ones(2, 30)), special(4, 30)),
    nanmedian=(along_each(torch.nanmedian), special(3, 4, 9)),
)
def test_nan_and_infinity(device, case):
    check(device, *case, grad=False)


@cases(
    integer_sum=(lambda x: [x.sum(1), x.cumsum(1)], below(2**40, 3, 50)),
    truth=(lambda x: [x.any(0), x.all(0), x.any(), x.all(())], mask(2, 30)),
    ties=(lambda x: [*x.max(1), *x.sort(stable=True), *x.mode(1)], below(3, 4, 15)),
    half=(lambda x: [x.sum(1), x.softmax(1)], normal(3, 3000, dtype=torch.float16)),
    bfloat=(lambda x: [x.mean(1), F.layer_norm(x, [300])], normal(3, 300, dtype=torch.bfloat16)),
    cdist=(lambda x, y: torch.cdist(x, y, 1), normal(2, 3, 4), normal(5, 4)),
    equal=(lambda x: torch.tensor([x.equal(y) for y in (x + 0, -x, x[0])]), normal(3, 4)),
    large_mean=(lambda x: x.var(1), lambda: torch.randn(2, 5000) + 1e4),
    long_row=(lambda x: x.sum(), lambda: torch.full((300_000,), 0.1)),
    empty=(lambda x: [x.sum(0), x.sum(1), x.mean(0), x.softmax(0), x.cumsum(0)], normal(0, 3)),
    empty_sort=(lambda x: [*x.sort(0), *x.sort(1), *x.topk(0, 0), x.median()], normal(0, 3)),
    scalar=(lambda x: [x.sum(0), *x.max(-1), x.softmax(0), x.cumsum(0), *x.sort()], normal()),
)
def test_dtypes_and_edges(device, case):
    check(device, *case, grad=False)


def entropies(x, target, weight):
    return [
        F.cross_entropy(x, target, w, ignore_index=1, reduction=reduction)
        for w in (None, weight.detach())
        for reduction in ("none", "mean", "sum")
    ] + [weight * 1]


def batch_norms(x, weight, bias):
    mean, var = torch.zeros_like(bias), torch.ones_like(bias)
    trained = F.batch_norm(x, mean, var, weight, bias, training=True)
    return trained, mean, var, F.batch_norm(x, mean.clone(), var.clone(), weight, bias)


def ctc(x, labels):
    lengths = ([12, 9, 3], [4, 0, 4])  # the last sample has too few frames
    return F.ctc_loss(x.log_softmax(2), labels, *lengths, reduction="none", zero_infinity=True)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


@cases(
    cross_entropy=(entropies, normal(9, 5), below(5, 9), lambda: torch.rand(5)),
    cross_entropy_2d=(entropies, normal(2, 5, 3, 4), below(5, 2, 3, 4), lambda: torch.rand(5)),
    all_ignored=(lambda x, t: F.nll_loss(x, t, ignore_index=0), normal(3, 4), below(1, 3)),
    layer=(lambda x, w, b: F.layer_norm(x, [3, 7], w, b), normal(5, 3, 7), *[normal(3, 7)] * 2),
    rms=(lambda x, w: F.rms_norm(x, [7], w), normal(5, 3, 7), normal(7)),
    group=(lambda x, w, b: F.group_norm(x, 2, w, b), normal(3, 6, 4, 5), normal(6), normal(6)),
    batch=(batch_norms, normal(3, 6, 4, 5), normal(6), normal(6)),
    batch_of_many=(batch_norms, normal(600, 3), normal(3), normal(3)),
    ctc=(ctc, normal(12, 3, 4), below(4, 3, 4, low=1)),
    batch_channels_last=(
        lambda x, w, b: batch_norms(channels_last(x), w, b),
        *(normal(3, 6, 4, 5), normal(6), normal(6)),
    ),
)
def test_losses_and_norms(device, case):
    check(device, *case)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(8, 16, 96, 96), (3, 8, 211, 209), (600, 64, 4, 8)])
def test_a_million_elements(device, shape):
    """From this size on, a CPU device too gets programs that are specialised to the layout."""
    if current().limits.platform == "Oclgrind":
        pytest.skip("hours in the simulator, where test_gpu_paths.py takes the same paths")

    def layers(x, weight, bias):
        norms = *batch_norms(x, weight, bias), F.group_norm(x, 4, weight, bias)
        return *norms, x.softmax(3), x.sum(0), F.max_pool2d(x, 2), F.pad(x, [1] * 4, "reflect")

    check(device, layers, normal(*shape), *[normal(shape[1])] * 2)


def test_a_target_out_of_range_raises(device):
    scores, targets = torch.randn(2, 3).to(device), torch.tensor([0, 3]).to(device)
    with pytest.raises(IndexError, match=r"cross_entropy.*index 3 is out of bounds for size 3"):
        F.cross_entropy(scores, targets).item()
    assert math.isfinite(F.cross_entropy(scores, targets // 2).item())


def test_new_shapes_build_no_new_programs(device):
    def run(*shape):
        x = torch.randn(shape).to(device)
        return x.sum(1), x.softmax(1), x.cumsum(1), x.sort(1)

    run(3, 40)
    before = len(current().programs)
    for shape in [(7, 33), (2, 100, 3), (1, 257)]:
        run(*shape)
    assert len(current().programs) == before
