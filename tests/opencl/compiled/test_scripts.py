"""`opshim run --compile`, on a script that knows nothing of it."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import json, sys, torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU())

    def forward(self, x):
        x, offset = self.layers(x), torch.ones(4)
        if x.is_cuda and sys.argv[1] == "named":
            home = "cuda" if torch.cuda.is_available() else "cpu"
            offset = offset.cuda() * torch.ones(4, device=home)
        return (x * 2 + (offset if sys.argv[1] == "named" else 1)).relu()


torch.manual_seed(0)
model, x = Net(), torch.randn(3, 4)
if sys.argv[1] == "named":
    model, x = model.to(device), x.to(device)
for _ in range(3):
    (loss := model(x).sum()).backward()
graphs = torch._dynamo.utils.counters["aot_autograd"]["ok"] if "torch._dynamo" in sys.modules else 0
print(json.dumps([loss.item(), model.layers[0].weight.grad.sum().item(), graphs]))
"""


@pytest.mark.parametrize("style", ["named", "unnamed"])
def test_an_unedited_script_is_compiled(tmp_path, monkeypatch, capsys, style):
    (script := tmp_path / "train.py").write_text(SCRIPT, encoding="utf-8")
    command = [sys.executable, "-m", "opshim", "run", "--backend", "opencl", "--compile"]
    done = subprocess.run([*command, script, style], capture_output=True, encoding="utf-8")
    assert (done.returncode, "eagerly" in done.stderr) == (0, False), done.stderr
    *found, graphs = json.loads(done.stdout)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "argv", ["", "on the CPU"])
        exec(SCRIPT, {})
    assert (found, graphs) == (pytest.approx(json.loads(capsys.readouterr().out)[:2]), 1)
