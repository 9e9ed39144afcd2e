"""torch-webgpu 0.0.1, which needs Python 3.12 and torch 2.9. Run pytest from that environment."""

import importlib.util

import pytest

from tests.support import run_python

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("torch_webgpu") is None, reason="torch-webgpu is not installed"
)

FORWARD = """
import copy, torch, opshim
from torch import nn

device = opshim.device("webgpu")
torch.manual_seed(0)
for options in ({}, {"trace": False}, {"faults": False}, {"faults": False, "verify": True}):
    # Its GELU is silently approximate, which takes the profile's rule or verify=True to cure.
    curve = nn.Tanh() if options == {"faults": False} else nn.GELU()
    mlp = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), curve, nn.Linear(16, 3))
    for x in (torch.randn(5, 8), torch.randn(2, 5, 8)):
        with opshim.patch(report=False, **options) as session, torch.no_grad():
            result = copy.deepcopy(mlp).to(device)(x.to(device)).cpu()
            product = x.view(-1, 8).to(device).mm(torch.eye(8).to(device)).cpu()
        print(options, [(r.op, r.status, r.route, r.reason) for r in session.report.gaps])
        torch.testing.assert_close((result, product), (mlp(x), x.view(-1, 8)))
        assert any(row.status == "failed" for row in session.report.gaps)
"""


def test_an_mlp_gives_the_cpus_result():
    done = run_python(FORWARD)
    print(done.stdout)
    assert done.returncode == 0, done.stderr[-3000:]
