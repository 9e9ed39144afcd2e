import math
import sys
import types

import pytest
import torch

import opshim
from tests.shared.whole_device import *  # noqa: F403
from tests.support import require


def test_the_dtypes_are_the_profiles_and_speed_hints_are_accepted(device):
    with opshim.redirect(device, report=False):
        dtypes = torch.accelerator.get_device_capability()["supported_dtypes"]
        assert torch.float16 in dtypes and not {torch.bfloat16, torch.complex64} & dtypes
        assert torch.cuda.is_bf16_supported() and torch.cuda.is_tf32_supported()
        assert not torch.cuda.is_bf16_supported(including_emulation=False)
        assert require("transformers.utils").is_torch_tf32_available()


def test_allocations_are_counted(device):
    with opshim.redirect(device, report=False):
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        kept = [torch.empty(8, device="cuda") for _ in range(3)]
        assert torch.accelerator.memory_stats()["allocation.all.allocated"] == before + len(kept)


@pytest.fixture
def library(request):
    made = torch.library.Library(f"late_{abs(hash(request.node.name))}", "DEF")
    made.define("twice(Tensor x) -> Tensor")
    yield made
    made._destroy()


@pytest.mark.parametrize("key", ["CompositeExplicitAutograd", "CompositeImplicitAutograd"])
def test_a_late_kernel_for_any_device_is_not_hidden(device, library, key):
    with opshim.patch(report=False) as session:
        library.impl("twice", lambda x: x + x, "CPU")
        library.impl("twice", lambda x: x + x, key)
        assert getattr(torch.ops, library.ns).twice(torch.ones(1).to(device)).tolist() == [2]
    assert not session.report.gaps


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_librarys_autocast_rule_holds_on_the_device(device, library, dtype, late):
    def load():
        library.impl("twice", lambda x: x + x, "CompositeExplicitAutograd")
        torch.library.register_autocast(f"{library.ns}::twice", "cuda", dtype, lib=library)

    if not late:
        load()
    with opshim.patch(report=False), torch.autocast(device.type):
        if late:
            load()
        for given in (torch.float16, torch.float32):
            x = torch.ones(1, dtype=given).to(device)
            assert getattr(torch.ops, library.ns).twice(x).dtype == dtype


def test_lightning_is_given_the_accelerator_that_it_can_see(device, monkeypatch):
    class Connector:
        def __init__(self, accelerator):
            self.accelerator = accelerator

    module = types.ModuleType("lightning.fabric.connector")
    module._Connector = Connector
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with opshim.redirect(device, report=False):
        chosen = [Connector(accelerator=name).accelerator for name in ("mps", "gpu", "cpu")]
    assert chosen == ["cuda", "cuda", "cpu"]


@pytest.mark.filterwarnings("ignore")
def test_flex_attention_and_its_gradients(device):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    leaves = [torch.randn(1, 2, 4, 16, requires_grad=True) for _ in range(3)]
    leaves.append(torch.randn(4, requires_grad=True))
    q, k, v, bias = leaves
    scores = q @ k.mT / 4 + bias
    expected = scores.masked_fill(torch.ones(4, 4).triu(1).bool(), -math.inf).softmax(-1) @ v
    wanted = torch.autograd.grad(expected.square().sum(), leaves)
    with opshim.patch(report=False):
        q, k, v, bias = (x.to(device) for x in leaves)
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 4, 4, device=device)
        found = flex_attention(q, k, v, lambda s, b, h, i, j: s + bias[j], block_mask=mask)
        gradients = torch.autograd.grad(found.square().sum(), leaves)
        torch.testing.assert_close(found.cpu(), expected)
    torch.testing.assert_close(gradients, wanted)
