"""The adapter of `tools/directml` tells DXCore that it has 2 GiB."""

import pytest
import torch
import torch_directml

import opshim


@pytest.mark.filterwarnings("error:.*does not report its memory")
def test_the_memory_is_the_adapters(device, monkeypatch):
    with opshim.redirect(device, report=False):
        assert torch.cuda.mem_get_info() == (2**31, 2**31)
        assert torch.cuda.get_device_properties(0).total_memory == 2**31
        assert torch.cuda.memory_allocated() == 0  # This adapter has no tiled resources.
        monkeypatch.setattr(torch_directml, "gpu_memory", lambda index, mib: [1, 16 / mib, 0])
        assert torch.cuda.memory_allocated() == torch.cuda.memory_reserved() == 80 * 2**20
