"""Each way to replace a checkpoint is undone when the audited script does not finish."""

from tests.support import require, run_python

SCRIPT = """
import os, pickle, shutil, numpy, torch
from safetensors.torch import save_file

weights = torch.ones(2).cuda().erfinv()
torch.save(weights, "draft")
os.replace("draft", "renamed.pt")
save_file({"weights": weights}, "model.safetensors")
numpy.save("array", numpy.ones(2))
with open("config.json", "w") as file:
    file.write("{}")
torch.jit.script(torch.nn.ReLU()).save("scripted")
os.remove("oldest.ckpt")
shutil.rmtree("epoch-1")
raise SystemExit(5)
"""
FILES = "renamed.pt model.safetensors array.npy config.json scripted oldest.ckpt epoch-1/w.bin"


def test_a_failed_script_leaves_the_files_as_they_were(tmp_path):
    require("safetensors")
    (tmp_path := tmp_path / "kv-cache-study").mkdir()
    (tmp_path / "epoch-1").mkdir()
    for name in FILES.split():
        (tmp_path / name).write_bytes(name.encode())
    (tmp_path / "a.py").write_text(SCRIPT, encoding="utf-8")
    done = run_python("-m", "opshim", "audit", "a.py", "--emulate", "ocl", cwd=tmp_path)
    assert done.returncode == 1 and "status 5" in done.stdout, done.stderr
    assert [(tmp_path / name).read_bytes().decode() for name in FILES.split()] == FILES.split()
    assert done.stderr.count("restored") == len(FILES.split())
