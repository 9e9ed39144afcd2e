import pytest
import torch

import opshim
from tests.shared.offload import *  # noqa: F403
from tests.shared.training_loop import reloaded


def test_emulation_refuses_what_the_backend_cannot_hold(device):
    with pytest.raises(RuntimeError, match=r"cannot hold torch.complex64"):
        torch.ones(2, dtype=torch.complex64, device=device)
    with opshim.patch(report=False, faults=False), pytest.raises(RuntimeError, match="float64"):
        torch.ones(2, device=device).double()


def test_mps_keeps_complex_numbers_but_not_float64():
    device = opshim.emulate("mps")
    with opshim.patch(report=False):
        spectrum = torch.fft.fft(torch.ones(4, device=device))
        precise = spectrum.to(torch.complex128)
        assert (spectrum.device, precise.device.type) == (device, "cpu")
        assert (precise.to(torch.complex64) * spectrum).device == device
        small = torch.ones(2).to(torch.float8_e4m3fn)
        assert reloaded(small, map_location=device).float().device == device


def test_a_device_without_limits_offloads_nothing():
    device = opshim.emulate("vulkan")
    with opshim.patch(report=False):
        assert (torch.ones(2, device=device).double() * 1j).device == device
