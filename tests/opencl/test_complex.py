"""Complex arithmetic and Fourier transforms on the OpenCL device."""

import pytest
import torch
from torch import fft
from torch.nn import functional as F

from tests.opencl.parity import below, cases, check, normal


def of_pairs(function):
    """The function of complex numbers, as one of tensors whose last dimension holds the parts."""

    def run(*inputs):
        given = [torch.view_as_complex(x) if x.is_floating_point() else x for x in inputs]
        results = function(*given)
        return [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]

    return run


def written(a, b):
    a = a.clone()
    a *= b
    a[1:].add_(b, alpha=2j)
    return [a]


@cases(
    arithmetic=(
        lambda a, b: [a + b, a - 2j, 3 - a, a * b.conj(), a / b, a.real * b, a.imag * 1j, -a],
        *(normal(3, 4, 2), normal(4, 2)),
    ),
    in_place=(written, normal(3, 4, 2), normal(4, 2)),
    polar=(lambda a: [a.abs(), a.angle(), a.sgn(), torch.polar(a.real, a.imag)], normal(9, 2)),
    functions=(lambda a: [a.exp(), a.log(), a.sqrt(), a.sin(), a**2, a**1.5], normal(9, 2)),
    choices=(lambda a, b: [a == b, a.where(a.real > 0, b)], normal(9, 2), normal(9, 2)),
    moved=(
        lambda a, i: [a.sum(0), a.mean(), a.flip(1), a.roll(1, 0), a[i], a.norm()],
        *(normal(3, 4, 2), below(3, 5)),
    ),
    products=(
        lambda a, b: [
            a @ b,
            b.mH @ a.mH,
            a @ b[:, 0],
            a[0].vdot(b[:, 0]),
            F.linear(a, a, b[1:, 0]),
        ],
        *(normal(3, 4, 2), normal(4, 4, 2)),
    ),
)
def test_values_and_gradients(device, case):
    check(device, of_pairs(case[0]), *case[1:])


def test_zeros_and_numbers_whose_squares_overflow(device):
    z = torch.tensor([0, -4, 3e30 + 4e30j, 3e-30 - 4e-30j, complex(-4, -0.0)])
    for function in (torch.abs, torch.sgn, torch.sqrt, torch.angle, lambda z: z[1:] / z[1:]):
        torch.testing.assert_close(function(z.to(device)).cpu(), function(z), atol=0, rtol=1e-6)


def test_a_conjugate_view_does_not_replay_the_plan_of_its_base(device):
    a = torch.randn(3, 3, dtype=torch.complex64)
    b = a.to(device)
    for _ in range(3):
        torch.testing.assert_close((b @ b).cpu(), a @ a)
    torch.testing.assert_close((b.conj() @ b).cpu(), a.conj() @ a)


def test_a_complex_result_does_not_fit_a_real_tensor(device):
    with pytest.raises(RuntimeError, match="can't be cast"):
        torch.ones(3).to(device).mul_(1j)


# One pass, mixed factors, the largest prime that is a pass, and two lengths for Bluestein's method.
@pytest.mark.parametrize("size", [1, 2, 7, 60, 61, 67, 134, 512])
def test_transforms_of_any_length(device, size):
    def transforms(z):
        return [
            fft.fft(z, norm="ortho"),
            fft.ifft(z.T, dim=0),
            fft.rfft(z.real, norm="ortho"),
            fft.irfft(z, size),
        ]

    check(device, of_pairs(transforms), normal(3, size, 2))


def test_transforms_along_several_dimensions(device):
    def transforms(z):
        return [fft.fftn(z), fft.rfft2(z.imag, dim=(2, 0)), fft.irfft2(z), fft.hfft2(z, (3, 5))]

    check(device, of_pairs(transforms), normal(3, 4, 6, 2))


def test_a_spectrogram_loss_and_the_way_back(device):
    def spectrogram(wave, target):
        window = torch.hann_window(32, device=wave.device)
        got, want = (
            torch.stft(w, 32, 8, window=window, return_complex=True) for w in (wave, target)
        )
        return F.l1_loss(got.abs(), want.abs()), torch.istft(got, 32, 8, window=window)

    check(device, spectrogram, normal(2, 128), normal(2, 128))
