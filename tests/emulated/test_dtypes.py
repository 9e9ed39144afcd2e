import torch

import opshim
from tests.shared.dtypes import *  # noqa: F403


def test_empty_like_takes_its_dtype_from_the_tensor():
    device = opshim.emulate("mps")
    with opshim.patch(report=False):
        stored = torch.ones(4).to(torch.float8_e4m3fn)
        moved = torch.empty_like(stored, device=device).copy_(stored)
        assert moved.float().sum().item() == 4 and moved.float().device == device


def test_a_backend_that_has_bfloat16_keeps_it():
    device = opshim.emulate("mps")
    with opshim.patch(report=False) as session:
        assert torch.ones(2).bfloat16().to(device).dtype == torch.bfloat16
    assert not session.report.notes
