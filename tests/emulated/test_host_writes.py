"""Every write reaches its target when a call runs on copies, however the write is spelt."""

import copy
import io
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

import opshim
from opshim.script.mixing import Mixer

aten = torch.ops.aten

#: Each writes to `t`. `o` is on the other side.
WRITES = {
    "method": lambda t, o: t.add_(o),
    "operator": lambda t, o: t.__imul__(o),
    "setitem": lambda t, o: t.__setitem__(0, o[1]),
    "out": lambda t, o: torch.add(o, o, out=t),
    "op": lambda t, o: aten.add_.Tensor(t, o),
    "op packet": lambda t, o: aten.add_(t, o),
    "op with out": lambda t, o: aten.mul.out(o, o, out=t),
    "foreach": lambda t, o: torch._foreach_add_([t], [o]),
    "foreach op": lambda t, o: aten._foreach_add_.List([t, t], [o, o]),
    "keyword": lambda t, o: aten.add_(other=o, self=t),
    "data": lambda t, o: t.data.add_(o),
    "a later argument": lambda t, o: second_is_written(o, t),
}


def second_is_written(source, target):
    if torch.overrides.has_torch_function((source, target)):
        return torch.overrides.handle_torch_function(
            second_is_written, (source, target), source, target
        )
    target.data[1:].add_(source[1:])


class Mixing(torch.overrides.TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.mixer = Mixer(device, move_in_place=None)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return self.mixer.call(func, args, kwargs or {})


@pytest.fixture
def device():
    device = opshim.emulate("directml")
    with opshim.patch(report=False):
        yield device


def values(dtype=torch.float32):
    return torch.arange(6, dtype=dtype).view(3, 2) + 1


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_reaches_its_target_and_its_aliases(device, write, mode):
    def outcome(target, other):
        alias = target[1]
        write(target, other)
        return target.cpu().tolist(), alias.cpu().tolist()

    with mode():
        expected = outcome(values(), values())
        assert outcome(values().to(device), values(torch.float64).to(device)) == expected
        view = torch.complex(values(), values()).to(device).imag
        base = torch.complex(values(), values()).to(device)
        assert outcome(base.real, view) == expected
        assert outcome(base.imag, values().to(device)) == expected
        with Mixing(device):
            assert outcome(values(), values().to(device)) == expected
            assert outcome(values().to(device), values()) == expected


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("norm", ["batch", "instance", "op"])
def test_running_statistics_are_updated(device, norm, mode):
    def statistics(x, where):
        mean, variance = torch.zeros(2, device=where), torch.ones(2, device=where)
        if norm == "op":
            aten.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5)
        elif norm == "batch":
            F.batch_norm(x, mean, variance, training=True)
        else:
            F.instance_norm(x, mean, variance)
        return mean.cpu(), variance.cpu()

    with mode():
        x = torch.arange(12.0).view(2, 2, 3)
        expected = statistics(x, "cpu")
        with Mixing(device):
            torch.testing.assert_close(statistics(x.to(device), "cpu"), expected)
        view = torch.complex(x, x).to(device)
        torch.testing.assert_close(statistics(view.real, device), expected)


def test_a_write_to_a_copy_is_differentiated(device):
    x = values().to(device).requires_grad_()
    with Mixing(device):
        total = torch.ones(3, 2)
        aten.mul_.Tensor(total, x * x).sum().backward()
    torch.testing.assert_close(x.grad.cpu(), 2 * values())


def test_writes_that_copies_would_lose_are_refused(device):
    x, wide = values().to(device), values(torch.float64).to(device)
    with pytest.raises(opshim.UnsupportedOpError, match="two of its arguments share"):
        torch._foreach_add_([x, x[1:]], [wide, wide[1:]])
    assert torch.equal(x.cpu(), values())
    torch._foreach_add_([x[:, 0], x[:, 1]], [wide[:, 0], wide[:, 1]])
    assert torch.equal(x.cpu(), 2 * values())


def saved(z):
    torch.save(z, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("read", [torch.abs, saved, copy.deepcopy, lambda z: z.data.mul_(3)])
def test_a_complex_view_stays_in_step_with_its_base(device, read, through_data):
    def outcome(x):
        z = torch.view_as_complex(x)
        (x.data if through_data else x).mul_(2)
        return read(z).cpu(), x.cpu()

    torch.testing.assert_close(outcome(values().to(device)), outcome(values()))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.set_(x + 1),
        lambda x: setattr(x, "data", x + 1),
        lambda x: x.t_().mul_(2),
        lambda x: x.unsqueeze_(0).mul_(2),
    ],
)
def test_a_complex_view_keeps_to_the_memory_that_it_was_taken_of(device, change):
    def outcome(x):
        z = torch.view_as_complex(x)
        change(x)
        return z.add_(1).cpu(), x.cpu()

    torch.testing.assert_close(outcome(values().to(device)), outcome(values()))
