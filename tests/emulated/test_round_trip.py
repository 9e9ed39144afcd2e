import pytest
import torch

import opshim
from tests.shared.round_trip import *  # noqa: F403
from tests.support import rows


@pytest.fixture(params=["bare", "directml"])
def device(request):
    return opshim.emulate(request.param)


def test_the_conjugate_bit_is_read_and_written():
    z = torch.randn(3, 4, dtype=torch.complex64)
    on_device = z.to(opshim.emulate("bare"))
    with opshim.patch(report=False):
        for each in (z, on_device):
            each.conj()[:, ::2].mul_(1 + 2j)
            each.conj().imag.exp_()
        torch.testing.assert_close(on_device.conj().exp().cpu(), z.conj().exp())


def test_a_missing_view_is_rebuilt_and_shares_memory():
    x = torch.zeros(6).to(opshim.emulate("bare", without=["aten::unfold", "aten::view"]))
    with opshim.patch(report=False) as session:
        x.unfold(0, 1, 2).fill_(1)
        x.view(2, 3)[1, 0] = 5
    assert x.cpu().tolist() == [1, 0, 1, 5, 1, 0]
    assert rows(session.report, op="aten::unfold", route="decomposition")


def test_a_view_forced_through_the_cpu_is_refused():
    x = torch.zeros(6).to(opshim.emulate("bare", without=["aten::unfold"]))
    with (
        opshim.patch(report=False, routes=("cpu",)),
        pytest.raises(opshim.UnsupportedOpError, match="a view must share memory"),
    ):
        x.unfold(0, 2, 2)
