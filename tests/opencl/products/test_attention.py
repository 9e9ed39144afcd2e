"""Scaled dot-product attention and its gradients."""

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import opshim
from opshim.impls.opencl.products import attention, flash
from tests.opencl.products.checks import SMALL, check, draw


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
        assert not fused(torch.zeros(4, 4, device=device, requires_grad=True))
        with sdpa_kernel(SDPBackend.MATH):
            assert not fused()


def test_attention_with_shared_heads_and_a_learned_mask(device):
    def shared(*tensors):
        return F.scaled_dot_product_attention(*tensors, enable_gqa=True)

    check(device, shared, *heads(5, 6, shared=2))
    check(device, F.scaled_dot_product_attention, *heads(5, 6), torch.randn(5, 6))


@pytest.mark.parametrize("shape", [None, (2, 1, 1, 6), (1, 6), (2, 4, 1, 6)], ids=str)
def test_one_query_with_shared_heads(device, shape):
    mask = shape and torch.rand(shape) > 0.3

    def run(*tensors):
        moved = shape and mask.to(tensors[0].device)
        return F.scaled_dot_product_attention(*tensors, moved, enable_gqa=True)

    check(device, run, *heads(1, 6, shared=2))


@pytest.mark.parametrize("options", [{}, {"verify": True}], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_attention_with_dropout(device, monkeypatch, masked, options):
    monkeypatch.setattr(attention, "scratch_elements", lambda limits: 100)
    mask = torch.rand(6, 7) > 0.3 if masked else torch.ones(6, 7, dtype=torch.bool).tril()
    mask[1] &= not masked  # a query that sees nothing
    torch.manual_seed(0)
    kept = torch.empty(2, 4, 6, 7, dtype=torch.bool, device=device).bernoulli_(0.75).cpu()

    def run(query, key, value):
        if query.is_cpu:
            scores = query @ key.mT / 8**0.5 + mask.log()
            return (torch.ops.aten._safe_softmax(scores, 3) * kept / 0.75) @ value
        torch.manual_seed(0)
        given = mask.to(device) if masked else None
        out = F.scaled_dot_product_attention(query, key, value, given, 0.25, not masked)
        assert "AttentionDropout" in out.grad_fn.name()
        return out.mul_(1)

    def slope(*tensors):
        return torch.autograd.grad(run(*tensors).square().sum(), tensors[0], create_graph=True)[0]

    with opshim.patch(report=False, **options) as session:
        check(device, run, *heads(6, 7))
        check(device, slope, *heads(6, 7))
    assert not session.report.gaps
