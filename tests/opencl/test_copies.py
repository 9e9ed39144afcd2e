"""Making, moving, casting, printing and saving tensors, all without a patch."""

import copy
import io
import pickle

import pytest
import torch

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
DTYPES += [torch.int64, torch.int32, torch.uint8, torch.bool]


def sample(dtype):
    return (torch.arange(24) * 1.3).view(2, 3, 4).to(dtype)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.complex64, torch.complex128, torch.float8_e5m2])
def test_every_dtype_travels_and_keeps_its_bits(device, dtype):
    host = sample(dtype)
    there = host.to(device)
    for view in (lambda t: t, lambda t: t[1:, ::2].mT, lambda t: t[0, 0, 1], lambda t: t[:0]):
        for back in (
            view(there).cpu(),
            view(there).contiguous().cpu(),
            view(host).to(device).cpu(),
        ):
            assert back.dtype == dtype and back.tolist() == view(host).tolist()


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_casts_round_as_on_the_cpu(device, dtype):
    host = torch.tensor([0.0, 0.4, -0.6, 1.00390625, 1.01171875, 2.0009765625, 100.7, -3.2, 1e-7])
    there = host.to(device).to(dtype)
    assert torch.equal(there.cpu(), host.to(dtype))
    assert torch.equal(there.float().cpu(), host.to(dtype).float())


def test_a_large_transpose(device):
    host = torch.randn(2, 131, 70)
    assert torch.equal(host.to(device).mT.contiguous().cpu(), host.mT)


def test_conjugate_and_negative_views(device):
    host = torch.randn(5, dtype=torch.complex64)
    there = host.to(device)
    assert torch.equal(there.conj().cpu(), host.conj())
    assert torch.equal(there.conj().resolve_conj().cpu(), host.conj())
    assert torch.equal((there.conj().imag + 1).cpu(), host.conj().imag + 1)


MAKERS = {
    "full": lambda d: torch.full((2, 3), -1.5, device=d),
    "ones of bool": lambda d: torch.ones(3, dtype=torch.bool, device=d),
    "arange": lambda d: torch.arange(7, -2, -2, device=d),
    "float arange": lambda d: torch.arange(0, 1, 0.1, device=d),
    "linspace": lambda d: torch.linspace(-1, 2, 8, device=d),
    "logspace": lambda d: torch.logspace(-3, 9, 7, device=d),
    "polar": lambda d: torch.polar(*sample(torch.float32).to(d)),
    "eye": lambda d: torch.eye(2, 3, device=d),
    "strided fill": lambda d: sample(torch.float32).clone().to(d)[:, 1].fill_(7)._base,
    "cat": lambda d: torch.cat([sample(torch.float32).to(d), sample(torch.int64).to(d)[:, :1]], 1),
    "cat many": lambda d: torch.cat(
        [sample(torch.float32)[:, :n].to(d) for n in [3, 0, 1, 2] * 4], 1
    ),
    "stack": lambda d: torch.stack(sample(torch.bool).to(d).view(6, 4).unbind(), -1),
    "grown": lambda d: torch.arange(3, device=d).resize_(5000)[:3],
}


@pytest.mark.parametrize("name", MAKERS)
def test_making_tensors(device, name):
    for _ in range(3):
        torch.testing.assert_close(MAKERS[name](device).cpu(), MAKERS[name]("cpu"))


def test_an_upload_does_not_see_later_changes(device):
    host = torch.zeros(100)
    there = host.to(device, non_blocking=True)
    host += 1
    assert not there.cpu().any()


@pytest.mark.parametrize("shape", [(), (2, 2), (40, 50)])
def test_printing(device, shape):
    host = torch.randn(shape)
    text = repr(host.to(device))
    assert "".join(text.split()) == "".join(repr(host).split())[:-1] + ",device='opencl:0')"


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("again", [saved, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_saving_and_copying(device, again):
    host = sample(torch.float32)
    result = again(host.to(device)[1])
    assert result.device == device and torch.equal(result.cpu(), host[1])
