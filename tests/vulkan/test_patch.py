"""patch() on a real backend."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opshim
from tests.support import rows, run_python, train


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_train_like_the_cpu(device, kind, trace):
    x, model = torch.randn(4, 3, 5), kind(5, 6, num_layers=2, bidirectional=True)

    def loss(m, d):
        return m(x.to(d))[0].pow(2).mean()

    with pytest.raises(NotImplementedError):
        train(model, loss, device)
    with opshim.patch(report=False, trace=trace) as session:
        assert_close(train(model, loss, device), train(model, loss, "cpu"))
    cells = [row for row in session.report.gaps if "_thnn_fused" in row.op]
    assert {(row.route, *row.phases) for row in cells} == {
        ("decomposition", "forward"),
        ("decomposition", "backward"),
    }
    assert not rows(session.report, route="cpu")


def test_a_kernel_that_quietly_falls_back_is_reported(device):
    x = torch.randn(4, dtype=torch.complex64)
    with opshim.patch(report=False) as session:
        assert_close(x.to(device).exp().cpu(), x.exp())
    (row,) = rows(session.report, route="cpu")
    assert row.op.startswith("aten::exp") and row.bytes_copied


@pytest.mark.parametrize("trace", [True, False])
def test_a_backend_imported_inside_the_block_is_patched(trace):
    done = run_python(
        f"""
import opshim, torch
with opshim.patch(trace={trace}):
    import torchvulkan
    torch.nn.GRU(2, 2).to("vulkan")(torch.ones(1, 2).to("vulkan"))
"""
    )
    assert done.returncode == 0, done.stderr
    assert "_thnn_fused_gru_cell" in done.stderr
