"""What a device without complex numbers and float64, such as DirectML, does with them."""

# ruff: noqa: F811 (a fixture is imported, then named as an argument)

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opshim
from tests.shared.training_loop import close, patched, reloaded  # noqa: F401
from tests.support import rows, train

WINDOW = torch.hann_window(8)

#: Each starts and ends with float32, and passes through what the device cannot hold.
DETOURS = {
    "stft": lambda x: torch.stft(x, 8, window=WINDOW.to(x.device), return_complex=True).abs(),
    "istft": lambda x: torch.istft(
        torch.stft(x, 8, window=WINDOW.to(x.device), return_complex=True) * 2,
        8,
        window=WINDOW.to(x.device),
    ),
    "filter": lambda x: torch.fft.irfft(torch.fft.rfft(x) * x[:, :9]),
    "real part": lambda x: torch.fft.fft2(x).real * x,
    "polar": lambda x: torch.polar(x.abs(), x).imag + x,
    "rotary": lambda x: torch.view_as_real(torch.view_as_complex(x.view(2, 8, 2)) * 1j) * 2,
    "complex number": lambda x: (2 + torch.exp(1j * x) - x * 2j).angle(),
    "complex scalar": lambda x: (x * torch.tensor(1j) + 1).abs(),
    "double": lambda x: (x.double() ** 3).sum(1).float(),
    "sum": lambda x: x.sum(0, dtype=torch.float64).type_as(x),
    "softmax": lambda x: F.softmax(x, 1, dtype=torch.float64).to(x) * x,
    "factory": lambda x: (x * torch.arange(16, dtype=torch.float64, device=x.device)).float(),
    "like": lambda x: (x + torch.ones_like(x, dtype=torch.complex64)).abs(),
    "empty": lambda x: torch.empty(2, 16, dtype=torch.cfloat, device=x.device).copy_(x).abs(),
    "empty like": lambda x: torch.empty_like(x, dtype=torch.float64).copy_(x).float(),
    "renorm": lambda x: x.renorm(2, 0, 1.0),
    "pseudoinverse": lambda x: torch.linalg.pinv(x) * torch.linalg.matrix_rank(x),
    "numpy": lambda x: (torch.tensor(np.arange(16.0), device=x.device) * x).to(torch.float32),
    "in place": lambda x: x.clone().mul_(x.double()),
    "assignment": lambda x: assign(x.clone(), x.double().square()),
    "named tuple": lambda x: x.double().max(1).values.float(),
    "eigenvalues": lambda x: torch.linalg.eigvals(x[:, :2]).abs(),
}


def assign(target, source):
    target[:, 1] = source[:, 0]
    return target


@pytest.mark.parametrize("name", DETOURS)
def test_results_return_to_the_device_with_the_cpus_gradients(device, patched, name):
    x = torch.randn(2, 16, requires_grad=True)
    moved = x.detach().to(device).requires_grad_()
    got, expected = DETOURS[name](moved), DETOURS[name](x)
    assert got.device == device and type(got) is torch.Tensor
    close(got, expected)
    got.square().sum().backward()
    expected.square().sum().backward()
    close(moved.grad, x.grad)
    assert any("cannot hold" in row.reason for row in rows(patched.report, route="cpu"))
    with torch.inference_mode():
        close(DETOURS[name](moved), expected)


def test_float64_keeps_its_precision_and_the_original_stays_plain(device, patched):
    original = torch.tensor([1 + 1e-12], dtype=torch.float64)
    x = original.to(device)
    assert x.is_cpu and x.item() == 1 + 1e-12 and "on the CPU for" in repr(x)
    x += 1
    assert original.item() == 1 + 1e-12 and original.float().is_cpu
    assert x.float().device == device and x.cpu().float().is_cpu
    assert torch.ones(1, device=device).to("cpu", torch.float64).float().is_cpu


def test_a_view_writes_through_to_its_base(device, patched):
    z = torch.zeros(2, dtype=torch.complex64, device=device)
    z.real.add_(torch.ones(2, device=device))
    torch.view_as_real(z)[0, 1] = 5
    z.data.imag[1] = 2
    [z][0][:1].real.mul_(3)
    assert z.tolist() == [3 + 5j, 1 + 2j]


def test_a_part_of_a_temporary_returns_to_the_device(device, patched):
    x = torch.randn(4)
    got = torch.fft.ifft(torch.fft.fft(x.to(device))).real
    assert got.device == device
    close(got, x)


def test_too_many_dimensions(device, patched):
    x = torch.randn([2] * 9)
    padded = F.pad(x.to(device), (1, 1))
    assert padded.is_cpu and torch.zeros([1] * 9, device=device).is_cpu
    assert padded.sum(0).device == device
    close(padded, F.pad(x, (1, 1)))


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.filter = nn.Parameter(torch.randn(5, dtype=torch.complex64))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(self.linear(x)) * self.filter)


def test_complex_parameters_train_save_and_come_back(device, patched):
    def run(device):
        torch.manual_seed(0)
        model = Spectral()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        model.to(device)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.eye(8).to(device)).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        twin = copy.deepcopy(model)
        twin.load_state_dict(reloaded(model.state_dict(), map_location=device))
        assert isinstance(twin.filter, nn.Parameter) and twin.filter.abs().device == device
        assert type(twin.cpu().filter) is nn.Parameter
        return twin.state_dict()

    torch.testing.assert_close(run(device), run(torch.device("cpu")))


def test_a_float64_model_trains(device, patched):
    model, x = (
        nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).double(),
        torch.randn(4, 3).double(),
    )

    def loss_of(model, device):
        return model(x.to(device)).sin().sum()

    torch.testing.assert_close(train(model, loss_of, device), train(model, loss_of, "cpu"))


@pytest.mark.parametrize("trace", [True, False])
def test_downcast(device, trace):
    values = torch.rand(3, dtype=torch.float64)
    with opshim.patch(report=False, trace=trace, float64="downcast") as session:
        x = values.to(device)
        made = [x, x.double(), x.sum(dtype=torch.float64), reloaded(values, map_location=device)]
        made += [f(3, dtype=torch.float64, device=device) for f in (torch.empty, torch.ones)]
        made += [nn.Linear(1, 1).double().to(device).weight]
        assert {(t.device, t.dtype) for t in made} == {(device, torch.float32)}
        close(x, values.float())
        assert x.to("cpu", torch.float64).dtype == values.clone().dtype == torch.float64
    assert not rows(session.report, route="cpu")
    assert any("downcast" in note for note in session.report.notes)


def test_it_needs_the_cpu_route(device):
    session = opshim.patch(report=False, routes=("decomposition",))
    with session, pytest.raises(opshim.UnsupportedOpError, match="cannot hold complex64"):
        torch.fft.fft(torch.ones(4, device=device))
    assert [row.op for row in rows(session.report, route="none")] == ["aten::fft_fft"]


def test_an_offloaded_tensor_outlives_the_block(device):
    with opshim.patch(report=False):
        z = torch.ones(2, dtype=torch.complex64).to(device)
    assert type(z.abs()) is torch.Tensor and z.abs().is_cpu
    with opshim.patch(report=False):
        assert z.abs().device == device


def test_verify_raises_no_false_alarm(device):
    with opshim.patch(report=False, verify=True) as session:
        x = torch.randn(2, 16).to(device).requires_grad_()
        for name in ("stft", "double", "factory", "like", "numpy"):
            DETOURS[name](x).sum().backward()
    assert not rows(session.report, status="wrong")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_complex_view_and_its_base_see_each_others_writes(device, patched, mode):
    values = torch.randn(2, 3, 2)

    def run(where):
        weight = values.clone().to(where).requires_grad_(torch.is_grad_enabled())
        base = weight * 2
        view = torch.view_as_complex(base)
        view[0].mul_(2j)
        base.add_(1)
        loss = view.abs().sum() + base.sum()
        return base, loss, *(torch.autograd.grad(loss, weight) if loss.requires_grad else ())

    with mode():
        for got, expected in zip(run(device), run("cpu"), strict=True):
            close(got, expected)


def test_each_row_has_a_reproduction_of_what_cannot_be_held(device, patched):
    torch.fft.rfft(torch.ones(4).to(device)).abs()
    assert "complex64" in rows(patched.report, op="aten::abs")[0].reproduction
