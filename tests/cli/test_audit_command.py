"""`opshim audit`, on files as people have them."""

import json
import os
import re
from textwrap import dedent

import pytest

from opshim.cli import main
from tests.support import ROOT, require, run_python

NETS = """
import torch
from torch import nn

class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Softplus())

class Net(nn.Module):
    def __init__(self, words=10):
        super().__init__()
        self.words, self.block = nn.Embedding(words, 4), Block()

    def forward(self, x, ids):
        return self.block(x + self.words(ids) + torch.ones(4))
"""

# An optimizer imports torch's compiler, which doubles a test's time, so few scripts have one.
TRAINING = """
import sys, torch
from nets import Block

device = {device}
model = Block().to(device)
optimizer = torch.optim.Adam(model.parameters())
try:
    for step in range(1, 100):
        print("step", step, *sys.argv[1:])
        torch.save(model.state_dict(), "best.pt")
        torch.save(step, "new.pt")
        model(torch.ones(2, 4).to(device)).sum().backward()
        optimizer.step()
except BaseException:
    open("handled", "w").close()
finally:
    open("finished", "w").close()
"""


@pytest.fixture
def audit(tmp_path):
    """Audit a script's text. Gives the finished process and its JSON report, if it made one."""
    (tmp_path / "nets.py").write_text(NETS, encoding="utf-8")

    def run(source, *flags, file="script.py"):
        (tmp_path / "script.py").write_text(dedent(source), encoding="utf-8")
        done = run_python("-m", "opshim", "audit", file, "--format", "json", *flags, cwd=tmp_path)
        return done, json.loads(done.stdout or "null")

    return run


def phases(report):
    return {phase for row in report["ops"] for phase in row["phases"]}


def test_with_no_accelerator_the_readmes_example_is_emulated_within_80_columns(tmp_path):
    for module in ("torchvulkan", "pyopencl"):
        (tmp_path / f"{module}.py").write_text("raise ImportError", encoding="utf-8")
    env = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    done = run_python("-m", "opshim", "audit", ROOT / "examples" / "classifier.py", env=env)
    assert done.returncode == 0, done.stderr
    assert "Runs with opshim" in done.stdout and "_thnn_fused_lstm_cell" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert "emulating DirectML" in done.stderr and "DirectML was emulated" in done.stdout


@pytest.mark.parametrize(
    "device",
    ["__import__('torch_directml').device()", "torch.device('cpu')"],
    ids=["directml", "no accelerator"],
)
def test_training_stops_after_its_steps_and_loses_no_checkpoint(audit, tmp_path, device):
    (tmp_path / "best.pt").write_bytes(b"a week of training")
    flags = "--emulate", "ocl", "--steps", "2", "--", "--steps", "7"
    done, report = audit(TRAINING.format(device=device), *flags)
    assert done.returncode == 0, done.stderr
    assert "step 2 --steps 7" in done.stderr and "step 3" not in done.stderr
    assert (report["backend"]["name"], report["backend"]["emulated"]) == ("ocl", True)
    assert phases(report) == {"forward", "backward", "optimizer"}
    (softplus,) = (row for row in report["ops"] if row["op"] == "aten::softplus.out")
    assert (softplus["status"], softplus["calls"]) == ("missing", 2)
    assert (tmp_path / "best.pt").read_bytes() == b"a week of training"
    assert re.search(r"restored .*best.pt", done.stderr)
    assert re.search(r"new checkpoint .*new.pt", done.stderr)
    assert not (tmp_path / "handled").exists() and not (tmp_path / "finished").exists()


def test_an_inference_script_below_the_wanted_coverage(audit, tmp_path):
    (tmp_path / "answers.txt").write_text("old", encoding="utf-8")
    source = """
    import pathlib, torch, nets
    device = "mps" if torch.backends.mps.is_available() else "cpu"
    with torch.inference_mode():
        nets.Block().to(device)(torch.ones(4, device=device))
    pathlib.Path("answers.txt").write_text("new")
    """
    done, report = audit(source, "--emulate", "ocl", "--fail-under", "100")
    assert done.returncode == 3 and "below 100%" in done.stderr
    assert phases(report) == {"forward"}
    assert "overwrote" in done.stderr and (tmp_path / "answers.txt").read_bytes() == b"new"


@pytest.mark.parametrize("file", ["nets.py", "project/wide.py:make(words=3)"])
def test_a_file_that_only_defines_a_model(audit, tmp_path, file):
    (tmp_path / "project").mkdir()
    for name, text in {
        "__init__": "",
        "parts": NETS,
        "wide": "from .parts import Net as make",
    }.items():
        (tmp_path / "project" / f"{name}.py").write_text(text, encoding="utf-8")
    done, report = audit("", "--emulate=ocl", "--input=2x4", "--input=2:int64", file=file)
    assert done.returncode == 0, done.stderr
    assert phases(report) == {"forward", "backward", "optimizer"}
    assert "aten::embedding_dense_backward" in {row["op"] for row in report["ops"]}


@pytest.mark.parametrize(
    "file, flags, cause",
    [("nets.py", [], "--input"), ("nets.py:Nett", ["--input", "4"], "defines Block, Net")],
)
def test_a_model_file_that_needs_other_arguments(audit, file, flags, cause):
    done, report = audit("", "--emulate", "ocl", *flags, file=file)
    assert (done.returncode, report) == (2, None) and cause in done.stderr


@pytest.mark.parametrize(
    "ending, cause",
    [("raise KeyError('no data')", "no data"), ("time.sleep(2); os.abort()", "process")],
    ids=["exception", "abort"],
)
def test_a_crash_leaves_a_partial_report(audit, ending, cause):
    source = f"import os, time, torch; torch.ones(2).cuda().erfinv(); {ending}"
    done, report = audit(source, "--emulate", "ocl")
    assert done.returncode == 1 and cause in report["error"]
    assert "aten::erfinv.out" in {row["op"] for row in report["ops"]}


def test_an_abort_names_the_op_that_was_running(audit):
    source = """
import os, torch
x = torch.ones(2).cuda()
library = torch.library.Library("toy", "DEF")
library.define("fall(Tensor x) -> Tensor")
library.impl("fall", lambda x: os.abort(), "PrivateUse1")
torch.ops.toy.fall(x)
"""
    done, report = audit(source, "--emulate", "ocl")
    assert done.returncode == 1 and "while toy::fall was running" in report["error"]
    assert (report["stopped_in"], report["summary"]["unserved"]) == ("toy::fall", 1)
    assert report["command"][0] == "audit" and report["command"][2:] == ["--emulate", "ocl"]


@pytest.mark.slow
def test_a_backend_without_a_driver_gives_way_to_emulation(audit, tmp_path, monkeypatch):
    require("torchvulkan")
    for name in ("VK_ICD_FILENAMES", "VK_DRIVER_FILES"):
        monkeypatch.setenv(name, str(tmp_path / "absent.json"))
    done, report = audit("import torch; torch.ones(2).cuda().erfinv()")
    assert done.returncode == 0, done.stderr
    assert (report["backend"]["name"], report["backend"]["emulated"]) == ("directml", True)


def test_a_script_that_only_copies_is_an_error_not_full_coverage(audit):
    done, report = audit("import torch; torch.ones(2).cuda()", "--emulate", "ocl")
    assert done.returncode == 1 and "ran nothing on the device" in done.stderr
    assert report["summary"]["native_share"] is None


def test_profiles_side_by_side(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("opshim.cli.audit.shipped_profiles", lambda: ("ocl", "mps"))
    script = tmp_path / "a.py"
    script.write_text("import torch; print(torch.ones(2).cuda().erfinv())", encoding="utf-8")
    assert main(["audit", str(script), "--emulate", "all", "--format", "json"]) == 0
    found = {
        report["backend"]["name"]: {row["op"]: row["status"] for row in report["ops"]}
        for report in json.loads(capfd.readouterr().out)["reports"]
    }
    assert list(found) == ["ocl", "mps"]
    assert (found["ocl"]["aten::erfinv.out"], found["mps"]["aten::erfinv"]) == ("missing", "native")


def test_emulated_vulkan_misses_what_the_live_backend_misses(audit):
    require("torchvulkan")
    found = []
    for flag in ("--backend", "--emulate"):
        done, report = audit("", flag, "vulkan", file=ROOT / "examples" / "classifier.py")
        assert done.returncode == 0, done.stderr
        assert report["backend"]["emulated"] == (flag == "--emulate")
        found.append({row["op"] for row in report["ops"] if row["status"] == "missing"})
    assert found[0] == found[1] and "aten::_thnn_fused_lstm_cell" in found[0]


@pytest.mark.slow
def test_spawned_workers_are_stopped_and_counted(audit):
    source = """
    import torch, nets

    def work(rank):
        model = nets.Block().cuda(rank)
        optimizer = torch.optim.SGD(model.parameters())
        while True:
            model(torch.ones(4).cuda(rank)).sum().backward()
            optimizer.step()

    if __name__ == "__main__":
        torch.multiprocessing.spawn(work, nprocs=2)
        print("trained to the end")
    """
    done, report = audit(source, "--emulate", "ocl")
    assert done.returncode == 0 and "trained to the end" not in done.stderr
    assert [row["calls"] for row in report["ops"] if row["op"] == "aten::softplus.out"] == [6]


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["absent.py"], "cannot read absent.py"),
        (["."], "folder"),
        (["a.ipynb"], "notebook"),
        (["a.py:Net"], "--input"),
        (["a.py", "--input", "3xx4"], "8x3x224x224"),
        (["a.py", "--input", "99999x99999"], "elements"),
        (["a.py", "--steps", "0"], "--steps"),
        (["a.py", "--fail-under", "nan"], "percentage"),
        (["a.py", "--epochs", "3"], "after --"),
        (["a.py", "--emulate", "directmk"], "directml"),
        (["a.py", "-o", "report.docx"], ".json"),
    ],
)
def test_wrong_usage_is_refused_before_the_script_runs(
    tmp_path, monkeypatch, capsys, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    for name in ("a.py", "a.ipynb"):
        (tmp_path / name).write_text("open('ran', 'w')", encoding="utf-8")
    assert main(["audit", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not (tmp_path / "ran").exists()
