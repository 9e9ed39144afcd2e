"""Matrix products."""

import math

import pytest
import torch
from torch.nn import functional as F

import opshim
from opshim.impls.opencl.products import clblast, schedules, tuning
from tests.opencl.products.checks import INTEGERS, SMALL, THIN, assert_near, check, draw
from tests.support import unavailable

PRODUCTS = {
    "mm": (torch.mm, (70, 33), (33, 90)),
    "transposed": (lambda a, b: a.T @ b.T, (20, 12), (36, 20)),
    "strided": (lambda a, b: a[1::2, 3:] @ b[::3, 1::2], (21, 12), (27, 20)),
    "expanded": (lambda a, b: a.expand(9, 5) @ b.expand(5, 11), (1, 5), (5, 1)),
    "bmm": (torch.bmm, (3, 10, 7), (3, 7, 9)),
    "linear": (F.linear, (2, 5, 16), (12, 16), (12,)),
    "addmm": (lambda *x: torch.addmm(*x, beta=0.5, alpha=-2), (9, 1), (9, 4), (4, 13)),
    "baddbmm": (lambda *x: torch.baddbmm(*x, beta=3), (2, 9, 13), (2, 9, 4), (2, 4, 13)),
    "addbmm": (torch.addbmm, (), (3, 9, 4), (3, 4, 5)),
    "mv": (torch.mv, (37, 50), (50,)),
    "addmv": (torch.addmv, (1,), (6, 50), (50,)),
    "dot": (torch.dot, (5000,), (5000,)),
    "no terms": (torch.addmm, (3,), (2, 0), (0, 3)),
    "no rows": (torch.mm, (0, 4), (4, 3)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_product(device, name):
    function, *shapes = PRODUCTS[name]
    check(device, function, *draw(*shapes))


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float16, torch.bfloat16, *INTEGERS], ids=str
)
@pytest.mark.parametrize("tile", [None, SMALL], ids=["chosen", "tiled"])
def test_product_dtypes(device, use, dtype, tile):
    if tile:
        use(tile, 2)
    inputs = draw((12,), (20, 36), (36, 12), dtype=dtype)
    check(device, lambda *x: torch.addmm(*x, alpha=2), *inputs, gradients=False)


@pytest.mark.parametrize("tile", [*schedules.TILES, THIN], ids=lambda t: "x".join(map(str, t)))
def test_every_tile_covers_its_edges(device, use, tile):
    m, n = tile.m + 4, tile.n + 4
    for splits, bias in ((1, (n,)), (1, (m, 1)), (1, (m, n)), (2, (n,))):
        use(tile, splits)
        check(device, torch.addmm, *draw(bias, (m, 48), (48, n)), gradients=False)


@pytest.mark.parametrize("shape", [(36, 20, 40), (35, 21, 37)], ids=["vectors", "singles"])
def test_tiled_loop_reads_every_layout(device, use, shape):
    m, k, n = shape
    for splits in (1, 2):
        use(SMALL, splits)
        check(device, torch.baddbmm, *draw((n,), (2, m, k), (2, k, n)))


def test_zero_factors_hide_nans(device):
    bad, good = torch.full((3, 3), math.nan, device=device), torch.ones(3, 3, device=device)
    assert torch.addmm(bad, good, good, beta=0).cpu().eq(3).all()
    assert torch.addmm(good, bad, good, alpha=0).cpu().eq(1).all()
    assert torch.addmm(good, bad, good).cpu().isnan().all()


def test_out_may_be_strided_empty_or_an_input(device):
    def run(a, b, c):
        whole = c.new_zeros(6, 12)
        torch.mm(a, b, out=whole[:, ::2])
        return torch.cat([whole.T, torch.mm(a, b, out=c.new_empty(0)), c.clone().addmm_(a, b)])

    check(device, run, *draw((6, 6), (6, 6), (6, 6)), gradients=False)
    a, b = draw((70, 70), (70, 70))
    target = a.to(device)
    assert torch.mm(target, b.to(device), out=target) is target
    assert_near(target, a.double() @ b.double(), torch.float32)


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (torch.mm, [(2, 3), (4, 2)], "cannot be multiplied"),
        (torch.bmm, [(2, 3, 3), (1, 3, 3)], "Expected size"),
        (torch.addmm, [(3,), (2, 3), (3, 2)], "expanded size"),
        (F.conv2d, [(1, 3, 5, 5), (2, 4, 3, 3)], "to have 4 channels"),
        (F.conv2d, [(1, 3, 2, 2), (2, 3, 3, 3)], "Kernel size can't be greater"),
        (F.conv2d, [(1, 3, 5, 5), (2, 3, 3, 3), (3,)], "expected bias"),
    ],
)
def test_bad_shapes_raise_torchs_own_error(device, function, shapes, message):
    with opshim.patch(report=False), pytest.raises(RuntimeError, match=message):
        function(*(x.to(device) for x in draw(*shapes)))


@pytest.mark.slow
def test_clblast(device, monkeypatch):
    if clblast.library() is None:
        unavailable("CLBlast is not installed")
    monkeypatch.setenv("OPSHIM_OPENCL_CLBLAST", "1")
    monkeypatch.setattr(tuning, "run", None)
    check(device, lambda c, a, b: torch.addmm(c, a[1:], b, alpha=2), *draw((9,), (13, 20), (20, 9)))
