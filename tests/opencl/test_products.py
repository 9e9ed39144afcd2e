"""Matrix products, convolutions and attention, against the CPU in float64."""

import dataclasses
import json
import math
import random

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import opshim
from opshim.errors import Declined
from opshim.impls.opencl import api
from opshim.impls.opencl.products import attention, clblast, flash, schedules, tuning, winograd
from opshim.impls.opencl.products.contraction import Schedule, Tile
from tests.support import unavailable

THIN = Tile("thin", 4, 6, 8, 4, 3)
SMALL = min(schedules.TILES)
# Relative to the largest expected value: a sum's rounding does not shrink where its terms cancel.
PRECISION = {torch.float64: 1e-13, torch.float32: 5e-6, torch.float16: 2e-3, torch.bfloat16: 2e-2}
INTEGERS = [torch.int64, torch.int32, torch.uint8]


@pytest.fixture(autouse=True)
def fresh_plans(device):
    api.forget_plans()
    yield
    api.forget_plans()


@pytest.fixture
def use(monkeypatch):
    """Runs every product with one schedule, whatever the device would choose."""

    def choose(tile, splits=1):
        def only(work, limits):
            return [Schedule(tile, 1 if work.triangle else splits)]

        monkeypatch.setattr(tuning, "candidates", only)
        api.forget_plans()

    return choose


@pytest.fixture
def as_gpu(monkeypatch):
    """Makes these modules decide as they would on a GPU."""

    def pretend(*modules):
        limits = dataclasses.replace(api.limits(), is_cpu=False)
        for module in modules:
            monkeypatch.setattr(module, "limits", lambda: limits)

    return pretend


def assert_near(actual, expected, dtype, slack=1):
    assert actual.dtype == dtype
    if not dtype.is_floating_point:
        torch.testing.assert_close(actual.cpu(), expected)
        return
    finite = expected[expected.isfinite()].abs()
    bound = slack * PRECISION[dtype] * (finite.max().item() if finite.numel() else 0)
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=bound, equal_nan=True)


def check(device, function, *inputs, gradients=True, slack=1):
    """Compares the result and the gradients, three times: the third call is a replay."""
    dtype = inputs[0].dtype
    if dtype is torch.float64 and not api.limits().fp64:
        pytest.skip("the device has no float64")
    gradients = gradients and dtype.is_floating_point
    exact = [(x.double() if dtype.is_floating_point else x).detach() for x in inputs]
    expected = function(*(x.requires_grad_(gradients) for x in exact))
    seed = torch.randn(expected.shape).to(dtype)
    slopes = torch.autograd.grad(expected, exact, seed.double()) if gradients else ()
    for _ in range(1 if api.limits().platform == "Oclgrind" else 3):
        moved = [x.to(device).requires_grad_(gradients) for x in inputs]
        actual = function(*moved)
        assert_near(actual.detach(), expected.detach(), dtype, slack)
        found = torch.autograd.grad(actual, moved, seed.to(device)) if gradients else ()
        for ours, theirs in zip(found, slopes, strict=True):
            assert_near(ours, theirs, dtype, slack)


def draw(*shapes, dtype=torch.float32):
    if dtype.is_floating_point:
        return [torch.randn(shape).to(dtype) for shape in shapes]
    return [torch.randint(0 if dtype is torch.uint8 else -99, 99, s).to(dtype) for s in shapes]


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


def random_convolution(choose, rank, transposed, dtype=torch.float32):
    def each(low, high):
        return [choose.randint(low, high) for _ in range(rank)]

    groups, inputs, outputs = (choose.randint(1, 3) for _ in range(3))
    taps, stride, dilation = each(1, 4), each(1, 3), each(1, 3 if rank < 3 else 2)
    reach = [d * (t - 1) + 1 for d, t in zip(dilation, taps, strict=True)]
    size = [r + extra for r, extra in zip(reach, each(2, 4), strict=True)]
    options = {"stride": stride, "padding": each(0, 1), "dilation": dilation, "groups": groups}
    filters = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    if transposed:
        options["output_padding"] = [choose.randrange(s) for s in stride]
    function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    shapes = (2, groups * inputs, *size), (*filters, *taps), (groups * outputs,)
    return (lambda *x: function(*x, **options), *draw(*shapes, dtype=dtype))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_convolutions(device, rank, transposed):
    choose = random.Random(rank)
    for _ in range(12 // rank):
        check(device, *random_convolution(choose, rank, transposed))


@pytest.mark.parametrize("tile", [SMALL, THIN], ids=["tiled", "thin"])
def test_convolution_in_the_gpu_loops(device, use, tile):
    for splits in (1, 3):
        use(tile, splits)
        inputs = draw((2, 8, 8, 8), (36, 4, 3, 3), (36,))
        check(device, lambda *x: F.conv2d(*x, stride=2, padding=1, groups=2), *inputs)


def test_depthwise_convolution_as_a_gpu_schedules_it(device, as_gpu):
    as_gpu(tuning)
    inputs = draw((2, 3, 9, 9), (3, 1, 5, 5), (3,))
    check(device, lambda *x: F.conv2d(*x, padding=2, groups=3), *inputs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64], ids=str)
def test_convolution_dtypes(device, dtype):
    inputs = draw((2, 4, 7, 6), (6, 2, 3, 2), (6,), dtype=dtype)
    check(device, lambda *x: F.conv2d(*x, stride=2, padding=1, groups=2), *inputs)


@pytest.mark.parametrize(
    ("taps", "stride", "padding", "extra"),
    [
        ((16,), 8, 4, 0),
        ((4, 3), (4, 3), 0, (3, 0)),
        ((6, 4), (3, 2), (4, 1), 1),
        ((2, 2, 4), 2, 1, 0),
    ],
)
def test_transposed_convolution_of_many_phases(device, taps, stride, padding, extra):
    function = getattr(F, f"conv_transpose{len(taps)}d")
    inputs = draw((2, 4, *[3] * len(taps)), (4, 3, *taps), (6,))
    check(device, lambda *x: function(*x, stride, padding, extra, groups=2), *inputs)


def test_convolution_keeps_channels_last_and_empty_batches(device):
    x, weight = draw((2, 4, 6, 6), (5, 4, 3, 3))
    x = x.contiguous(memory_format=torch.channels_last)
    check(device, F.conv2d, x, weight)
    assert F.conv2d(x.to(device), weight.to(device)).stride() == F.conv2d(x, weight).stride()
    check(device, F.conv2d, x[:0], weight)


@pytest.fixture
def small_winograd(as_gpu, monkeypatch):
    as_gpu(winograd)
    monkeypatch.setattr(winograd, "_FEWEST_CHANNELS", 1)
    monkeypatch.setattr(winograd, "_FEWEST_TILES", 1)
    monkeypatch.setattr(winograd, "scratch_elements", lambda limits: 4000)
    monkeypatch.setattr("opshim.impls.opencl.products.windows.Contraction", None)


@pytest.mark.parametrize(("size", "padding"), [((8, 8), 1), ((7, 10), 0), ((5, 6), (2, 1))])
@pytest.mark.parametrize("function", [F.conv2d, F.conv_transpose2d], ids=["plain", "transposed"])
def test_winograd(device, small_winograd, function, size, padding):
    if function is F.conv_transpose2d:
        size = [n + 2 for n in size]
    inputs = draw((3, 5, *size), (5, 5, 3, 3), (5,))
    check(device, lambda *x: function(*x, padding=padding), *inputs)


def test_winograd_keeps_an_infinity_to_its_own_windows(device, small_winograd):
    x, weight = draw((1, 2, 8, 8), (3, 2, 3, 3))
    x[0, 0, 2, 5] = math.inf
    check(device, F.conv2d, x, weight)


def heads(queries, keys, dtype=torch.float32, shared=1):
    return draw((2, 4, queries, 8), *[(2, 4 // shared, keys, 8)] * 2, dtype=dtype)


def causal(*tensors):
    return F.scaled_dot_product_attention(*tensors, is_causal=True)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (9, 9), (5, 14), (14, 5)])
@pytest.mark.parametrize(
    "function", [F.scaled_dot_product_attention, causal], ids=["all", "causal"]
)
def test_attention(device, function, queries, keys):
    # With one key the true gradient of the scores is 0, so no error is small beside it.
    check(device, function, *heads(queries, keys), gradients=keys > 1)


@pytest.mark.parametrize("tile", [None, SMALL], ids=["chosen", "tiled"])
def test_causal_attention_over_several_tiles(device, use, as_gpu, monkeypatch, tile):
    if tile:
        use(tile)
        as_gpu(attention)
    monkeypatch.setattr(flash, "suits", lambda call: False)
    check(device, causal, *draw(*[(1, 1, 140, 4)] * 3))


@pytest.fixture
def only_flash(as_gpu, monkeypatch):
    as_gpu(flash)
    monkeypatch.setattr(flash, "_LOCAL_BYTES", 0)
    monkeypatch.setattr(attention.Attention, "_each_row", None)


@pytest.mark.parametrize(
    ("queries", "keys", "features"),
    [(130, 67, 4), (17, 70, 36), pytest.param(17, 70, 72, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize(
    "function", [F.scaled_dot_product_attention, causal], ids=["all", "causal"]
)
def test_flash_attention(device, only_flash, function, queries, keys, features):
    check(device, function, *draw((1, 1, queries, features), *[(1, 1, keys, features)] * 2))


def test_flash_attention_of_interleaved_heads_with_a_mask(device, only_flash):
    mask = torch.rand(2, 1, 20, 66) > 0.3
    mask[0, 0, 3] = mask[1, 0, 5, :64] = False

    def run(*tensors):
        moved = mask.to(tensors[0].device)
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in tensors), moved)

    check(device, run, *draw((2, 20, 2, 8), *[(2, 66, 2, 8)] * 2))


@pytest.mark.parametrize("shape", [(6, 7), (2, 1, 6, 7), (2, 4, 1, 7)], ids=str)
@pytest.mark.parametrize("room", [1, 200, 10_000])
def test_attention_masks_in_parts(device, monkeypatch, shape, room):
    monkeypatch.setattr(attention, "scratch_elements", lambda limits: room)
    mask = torch.rand(shape) > 0.3
    mask.view(-1, 7)[1] = False  # a query that sees nothing

    def run(*tensors):
        return F.scaled_dot_product_attention(*tensors, mask.to(tensors[0].device), scale=0.7)

    check(device, run, *heads(6, 7))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16], ids=str)
def test_attention_dtypes(device, dtype):
    check(device, causal, *heads(6, 6, dtype))


def test_attention_is_one_op_unless_it_cannot_be(device):
    def fused(*extra, shared=1, **options):
        tensors = [x.to(device).requires_grad_() for x in heads(4, 4, shared=shared)]
        out = F.scaled_dot_product_attention(*tensors, *extra, **options)
        return "FlashAttention" in out.grad_fn.name()

    with opshim.patch(report=False):
        assert fused()
        assert fused(shared=2, enable_gqa=True)
        assert not fused(dropout_p=0.5)
        assert not fused(torch.zeros(4, 4, device=device, requires_grad=True))
        with sdpa_kernel(SDPBackend.MATH):
            assert not fused()


def test_attention_with_shared_heads_and_a_learned_mask(device):
    def shared(*tensors):
        return F.scaled_dot_product_attention(*tensors, enable_gqa=True)

    check(device, shared, *heads(5, 6, shared=2))
    check(device, F.scaled_dot_product_attention, *heads(5, 6), torch.randn(5, 6))


@pytest.fixture
def tuner(monkeypatch, tmp_path, as_gpu):
    """Tunes every product between two schedules, of which the second is made to look faster."""
    options = [Schedule(SMALL, 1), Schedule(SMALL, 2)]
    timed = []

    def seconds_of(launch):
        launch()
        timed.append(launch)
        return 1e-3 / len(timed)

    as_gpu(tuning)
    monkeypatch.setenv("OPSHIM_OPENCL_CLBLAST", "0")
    monkeypatch.setattr(tuning, "cache_directory", lambda: tmp_path)
    monkeypatch.setattr(tuning, "candidates", lambda work, limits: list(options))
    monkeypatch.setattr(tuning, "seconds_of", seconds_of)
    monkeypatch.setattr(tuning, "_WORTH_TUNING", 0)
    monkeypatch.setattr(tuning, "_PLAUSIBLE", math.inf)
    monkeypatch.setattr(tuning, "_choices", {})
    return timed


def multiply_afresh(device):
    """As a new process would."""
    tuning._choices.clear()
    api.forget_plans()
    check(device, torch.mm, *draw((36, 48), (48, 36)), gradients=False)


def test_tuning_is_done_once_and_kept_on_disk(device, tuner, tmp_path):
    multiply_afresh(device)
    multiply_afresh(device)
    assert len(tuner) == 2
    (saved,) = tmp_path.iterdir()
    assert list(json.loads(saved.read_bytes())["choices"].values()) == [[*SMALL, 2]]


def test_the_faster_of_two_ways_is_kept_and_a_refused_one_passed_over(device, tuner):
    def refuse():
        raise Declined("too few registers")

    for _ in range(2):
        assert tuning.either("work", [64, 64], lambda: "first", lambda: "second") == "second"
    assert len(tuner) == 2
    assert tuning.either("other work", [64, 64], refuse, lambda: "second") == "second"


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", b"[]", b'{"format": 1, "choices": 3}'])
def test_a_damaged_tuning_file_is_replaced(device, tuner, damage):
    path = tuning.choices().path
    path.write_bytes(damage)
    multiply_afresh(device)
    assert len(json.loads(path.read_bytes())["choices"]) == 1


def test_deterministic_mode_does_not_tune(device, tuner):
    torch.use_deterministic_algorithms(True)
    try:
        multiply_afresh(device)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not tuner


def test_a_refused_tile_gives_way_to_the_next(device, monkeypatch):
    def prepare(work, schedule, real=tuning.prepare):
        if schedule.tile != SMALL:
            raise Declined("too few registers")
        return real(work, schedule)

    options = [Schedule(tile) for tile in schedules.TILES]
    monkeypatch.setattr(tuning, "candidates", lambda work, limits: options)
    monkeypatch.setattr(tuning, "prepare", prepare)
    check(device, torch.mm, *draw((36, 48), (48, 36)), gradients=False)


@pytest.mark.slow
def test_clblast(device, monkeypatch):
    if clblast.library() is None:
        unavailable("CLBlast is not installed")
    monkeypatch.setenv("OPSHIM_OPENCL_CLBLAST", "1")
    monkeypatch.setattr(tuning, "run", None)
    check(device, lambda c, a, b: torch.addmm(c, a[1:], b, alpha=2), *draw((9,), (13, 20), (20, 9)))
