"""Padding, pooling, interpolation and grid sampling on the OpenCL device."""

import itertools
import random

import pytest
import torch
from torch.nn import functional as F

from tests.opencl.parity import cases, check, normal, special


def layouts(function):
    def run(x):
        results = [function(x), function(x.movedim(1, -1).contiguous().movedim(-1, 1))]
        return [y for r in results for y in (r if isinstance(r, tuple) else (r,))]

    return run


def image(rng, axes, least=1):
    return normal(2, rng.randint(1, 5), *(rng.randint(least, 9) for _ in range(axes)))


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
def test_padding(device, mode, axes):
    rng = random.Random(axes)
    for _ in range(5):
        widths = [rng.randint(-1, 3) for _ in range(2 * axes)]
        check(device, layouts(lambda x, w=widths: F.pad(x, w, mode)), image(rng, axes, 4))


@pytest.mark.parametrize("axes", [2, 3])
def test_pooling(device, axes):
    rng = random.Random(axes)
    names = ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool")
    maximum, average, adaptive_maximum, adaptive_average = (
        getattr(F, f"{n}{axes}d") for n in names
    )
    for ceil, padded, divisor in itertools.product((False, True), (False, True), (None, 3)):
        window = [rng.randint(2, 3) for _ in range(axes)]
        stride, pad = [rng.randint(1, 3) for _ in range(axes)], rng.randint(0, 1)
        counts = [rng.randint(2, 11) for _ in range(axes)]
        for function, *options in [
            (maximum, window, stride, pad, rng.randint(1, 2), ceil, True),
            (average, window, stride, pad, ceil, padded, divisor),
            (adaptive_maximum, counts, True),
            (adaptive_average, counts),
        ]:
            check(device, layouts(lambda x, f=function, o=options: f(x, *o)), image(rng, axes, 5))


def unpooled(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)


def fractional(x, samples):
    pooled = F.fractional_max_pool2d(x, (2, 3), (4, 5), None, True, samples.detach())
    return *pooled, samples * 1


@cases(
    unpool=(unpooled, normal(2, 3, 6, 8)),
    fractional=(fractional, normal(2, 3, 9, 11), lambda: torch.rand(2, 3, 2)),
    no_batch=(lambda x: [F.max_pool2d(x, 2), F.pad(x, [1] * 4, "reflect")], normal(3, 4, 5)),
    empty_batch=(lambda x: [F.max_pool2d(x, 2), F.avg_pool2d(x, 2)], normal(0, 3, 4, 5)),
    long_signal=(lambda x: F.pad(x, (200, 200), "reflect"), normal(1, 1, 20_000)),
)
def test_other_shapes(device, case):
    check(device, *case)


def test_pooling_nan_and_infinity(device):
    def pools(x):
        return *F.max_pool2d(x, 3, 2, 1, return_indices=True), F.avg_pool2d(x, 2)

    check(device, pools, special(2, 3, 8, 8), grad=False)


@pytest.mark.parametrize(
    ("mode", "axes", "antialias"),
    [
        *((mode, axes, False) for mode in ("nearest", "nearest-exact") for axes in (1, 2, 3)),
        ("linear", 1, False),
        ("trilinear", 3, False),
        *itertools.product(("bilinear", "bicubic"), [2], (False, True)),
    ],
)
def test_interpolation(device, mode, axes, antialias):
    rng = random.Random(axes)
    for turn in range(12):
        options = {"mode": mode, "antialias": antialias}
        if "nearest" not in mode:
            options["align_corners"] = turn % 3 == 0
        if turn % 2:
            options["size"] = [rng.randint(2, 14) for _ in range(axes)]
        else:
            options["scale_factor"] = [rng.choice([0.6, 1.7, 2, 2.1, 3]) for _ in range(axes)]
        check(device, layouts(lambda x, o=options: F.interpolate(x, **o)), image(rng, axes, 4))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "axes"), [("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("bilinear", 3)]
)
def test_grid_sample(device, mode, axes, padding):
    def sample(x, grid):
        return [F.grid_sample(x, grid, mode, padding, corners) for corners in (False, True)]

    check(device, sample, normal(2, 3, *(4, 5, 6)[:axes]), normal(2, *(3, 4, 2)[:axes], axes))


@pytest.mark.parametrize("axes", [2, 3])
def test_grid_sample_at_nan_and_infinity(device, axes):
    def sample(x, grid):
        return F.grid_sample(x, grid, align_corners=False)

    check(device, sample, normal(2, 3, *[4] * axes), special(2, *[4] * axes, axes), grad=False)
