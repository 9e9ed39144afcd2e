import pytest
import torch

from benchmarks import workloads
from opshim._torch.modes import Mode
from opshim.backends.live import Backend
from opshim.compare.reference import is_checkable
from opshim.routing.reproduction import reproduce
from tests.verifying import run_reproduction

aten = torch.ops.aten
VULKAN = Backend("vulkan", "vulkan", "PrivateUse1")
CPU = torch.device("cpu")


def runs_on_the_cpu(source):
    run_reproduction(source.replace(", torchvulkan", ""), CPU)


class Reproducing(Mode):
    def __init__(self):
        super().__init__()
        self.sources = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if is_checkable(op) and op not in self.sources and "mkldnn" not in op.name():
            self.sources[op] = [
                reproduce(op, args, kwargs or {}, VULKAN, s) for s in ("failed", "wrong")
            ]
        return op(*args, **kwargs or {})


def test_every_op_of_the_workloads_has_a_short_one_that_runs():
    with Reproducing() as mode:
        for name in ("policy", "gpt", "lstm", "unet"):
            workloads.make_step(name, "cpu", small=True)()
    assert len(mode.sources) > 50
    for failed, wrong in mode.sources.values():
        assert failed.startswith('import torch, torchvulkan\ndevice = "vulkan"\n')
        assert "opshim" not in failed + wrong
        assert len(wrong.splitlines()) < 20
        runs_on_the_cpu(failed)
        runs_on_the_cpu(wrong)


SECRET = torch.full((3, 3), 7391.25)


@pytest.mark.parametrize("status", ["failed", "wrong"])
@pytest.mark.parametrize(
    ("op", "args"),
    [
        (aten.add.Tensor, (SECRET, 7391.25)),
        (aten.fill_.Scalar, (SECRET.t(), 7391)),
        (aten.full.default, ([2], -7391.0)),
        (aten.embedding.default, (SECRET, torch.tensor([7391]))),
        (aten._foreach_mul_.ScalarList, ([SECRET.clone() for _ in range(99)], [7391.0] * 99)),
        (aten.index.Tensor, (SECRET, [None, torch.tensor([7391])])),
        (aten.linalg_cholesky_ex.default, (SECRET,)),
        (aten.lu_unpack.default, (SECRET, torch.full((3,), 7391, dtype=torch.int32))),
        (aten.masked_fill.Scalar, (SECRET, SECRET > 0, -torch.inf)),
    ],
)
def test_it_holds_no_data_and_still_runs(op, args, status):
    source = reproduce(op, args, {}, VULKAN, status)
    assert "7391" not in source
    assert len(source) < 600
    runs_on_the_cpu(source)


def test_text_is_never_code():
    source = reproduce(
        aten.gelu.default, (SECRET,), {"approximate": "'); steal('"}, VULKAN, "failed"
    )
    assert "steal" not in source
