"""What `opshim explain` and `opshim ops` foretell is what patch() then does."""

import io

import pytest
import torch
import torch.nn.functional as F

import opshim
from opshim.backends.profile import load_profile
from opshim.tools.explain import explain
from opshim.tools.ops.forecast import Forecast
from opshim.tools.ops.listing import Listing


def model_step(device):
    x = torch.rand(2, 4, 6).to(device).requires_grad_()
    hidden = torch.nn.LSTM(6, 6).to(device)(x)[0]
    hidden = F.elu(F.group_norm(F.pad(hidden, (1, 1), mode="replicate"), 2))
    loss = hidden.lerp(hidden.roll(1, 0), 0.3).amin(1).logsumexp(1).sum()
    (loss + torch.linalg.svdvals(x[0]).sum() + x.sort().values.cumsum(1).sum()).backward()


@pytest.mark.parametrize("profile", ["directml", "directml-0.2.0", "vulkan", "mps", "webgpu"])
def test_ops_foretells_each_route(profile):
    device = opshim.emulate(profile)
    with opshim.patch(report=False) as session:
        model_step(device)
    taken = {row.op: row.route for row in session.report.gaps if row.status == "missing"}
    table = Listing(Forecast(load_profile(profile)), is_live=False).entries
    assert taken
    assert {row.op: row.route for row in table if row.op in taken} == taken


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.amin(0),
        lambda x: torch.linalg.svdvals(x),
        lambda x: torch.sparse_coo_tensor([[0]], [1.0], (2,), device=x.device).to_dense(),
    ],
    ids=["amin", "svd", "sparse"],
)
def test_explain_reads_torchs_own_error_and_its_advice_works(device, call):
    x = torch.rand(3, 3).to(device)
    with pytest.raises(NotImplementedError) as raised:
        call(x)
    (gap,) = explain(io.BytesIO(str(raised.value).encode()), backend="directml").gaps
    with opshim.patch(report=False) as session:
        torch.testing.assert_close(call(x).cpu(), call(x.cpu()))
    assert {row.route for row in session.report.gaps} == {gap.route}


def test_explain_does_not_answer_opshims_own_error_with_patch(device):
    with (
        opshim.patch(report=False, routes=("custom",)),
        pytest.raises(NotImplementedError) as raised,
    ):
        torch.ones(3, device=device).erfinv()
    data = explain(io.BytesIO(str(raised.value).encode())).to_dict()
    assert [(row["op"], row["cause"]) for row in data["ops"]] == [("aten::erfinv.out", "unserved")]
    assert data["lines_to_add"] is None
