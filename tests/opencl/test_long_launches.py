"""Work that would make Windows reset a GPU, on a pretended one that can bear very little."""

import dataclasses

import pytest
import torch
from torch.nn import functional as F

from opshim.impls.opencl.products import schedules
from opshim.impls.opencl.products.contraction import Form, Triangle
from opshim.impls.opencl.runtime import api, vendors
from tests.opencl.parity import as_on_a_gpu, below, cases, check, normal, special


@pytest.fixture
def launches(monkeypatch):
    """The offset of each launch."""
    enqueue, seen = api.current()._enqueue, []

    def watch(queue, kernel, size, local, offset):
        seen.append(offset)
        return enqueue(queue, kernel, size, local, offset)

    monkeypatch.setattr(api.current(), "_enqueue", watch)
    return seen


def weak_gpu(group=64, **family):
    family = dataclasses.replace(vendors.OTHER, **family)
    return as_on_a_gpu(family=family, compute_units=2, group=group)


def ctc(scores, labels):
    return F.ctc_loss(scores, labels, [9] * 5, [3] * 5, reduction="none")


@cases(
    sum=(lambda x: x.sum(1), normal(5, 9000)),
    lists=(lambda x, y: torch._foreach_neg([x, y]), normal(9000), normal(70)),
    transposition=(lambda x: x.t().contiguous(), normal(700, 500)),
    lu=(lambda x: torch.linalg.lu_factor(x)[0], normal(5, 4, 4)),
    ctc=(ctc, normal(9, 5, 4), below(4, 5, 3, low=1)),
)
def test_a_launch_of_many_work_groups_is_cut_between_them(device, launches, case):
    with weak_gpu(core_effort=1):
        check(device, *case, grad=False)
    assert any(launches)


def bag(mode):
    def call(table, words):
        starts = torch.tensor([0, 3, 3, 50]).to(words.device)
        return F.embedding_bag(words, table, starts, mode=mode, padding_idx=2)

    return call, normal(20, 3), below(20, 70)


def ties(*shape):
    return lambda: special(*shape)().round()


def product_at(x, index, values):
    return x.scatter_reduce(0, index, 1 + values.detach() / 9, "prod").detach()


@cases(
    softmax=(lambda x: x.softmax(1), normal(3, 1500)),
    logsumexp=(lambda x: x.detach().logsumexp(0), normal(700, 3)),
    mean_of_bags=bag("mean"),
    max_of_bags=bag("max"),
    scattered_product=(product_at, normal(3), below(3, 70), normal(70)),
    average_pool=(lambda x: F.adaptive_avg_pool2d(x, (2, 1)), normal(2, 7, 23)),
    max_pool=(lambda x: F.max_pool2d(x, (3, 19), 2, 1, 2, True, True), ties(2, 8, 41)),
    adaptive_max_pool=(lambda x: F.adaptive_max_pool2d(x, (2, 1), True), normal(2, 7, 23)),
)
def test_a_long_loop_takes_several_launches(device, launches, case):
    function, *makers = case
    counts = []
    for steps in (1 << 19, 16):
        with weak_gpu(group=4, longest_loop=steps):
            before = len(launches)
            function(*(make().to(device) for make in makers))
            counts.append(len(launches) - before)
    assert counts[1] > counts[0]
    with weak_gpu(group=4, longest_loop=16):
        check(device, *case)


@pytest.mark.parametrize("family", vendors.FAMILIES, ids=repr)
def test_no_work_group_gets_too_long_a_sum(family):
    work = Form(64, 576, 1 << 27, 1, torch.float32, Triangle.NONE, True, True)
    with as_on_a_gpu(family=family, group=256):
        for tile, splits in schedules.candidates(work, api.limits()):
            assert tile.m * tile.n * work.k // splits <= family.core_effort


def test_the_mode_is_found_without_walking_a_line(device):
    def lines():
        x = torch.randint(-3, 4, (40, 31)).float()
        x[0], x[1, 3:], x[2, :16] = torch.arange(31), torch.inf, -torch.inf
        return x

    check(device, lambda x: [x.mode(0).values, x.mode(1).values], lines, grad=False)
