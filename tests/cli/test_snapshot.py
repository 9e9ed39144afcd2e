import json
import shlex
from dataclasses import replace

import pytest

from opshim.backends.profile import load_profile
from opshim.cli import main
from tests.support import require, run_python

# A backend that opshim does not know by name, with a fault of each kind.
BACKEND = """
import os, time, torch, opshim

device = opshim.emulate(os.path.join(os.path.dirname(__file__), "sound.json"))
library = torch.library.Library("aten", "IMPL")

def plant(name, fault):
    # On top of the device's own kernel, since one that copies to the CPU counts as missing.
    sound = torch.library.get_kernel(f"aten::{name}.out", "PrivateUse1")
    def kernel(keys, x, *, out):
        return out.copy_(fault(x, sound.call_boxed(keys, x, out=out).clone()))
    library.impl(name + ".out", kernel, "PrivateUse1", with_keyset=True)

def refuse(x, result):
    if x.dtype == torch.float16:
        raise RuntimeError("The parameter is incorrect.")
    return result

plant("sin", lambda x, result: result if x.is_contiguous() else result + 1)
plant("cos", refuse)
plant("tan", lambda x, result: result if x.is_contiguous() else os.abort())
plant("exp", lambda x, result: result.masked_fill(result != result, 0))
plant("atan", lambda x, result: time.sleep(600))
"""


def probe(tmp_path, *options):
    require("expecttest")
    (tmp_path / "planted.py").write_text(BACKEND, encoding="utf-8")
    replace(load_profile("directml"), faults=()).save(tmp_path / "sound.json")
    command = shlex.split("-m opshim snapshot --backend emulated --import planted -o profile.json")
    done = run_python(*command, *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    profile = load_profile(tmp_path / "profile.json")
    observed = [fault for fault in profile.faults if fault.evidence == "observed"]
    return {fault.op: fault for fault in observed}, profile, done.stdout


def test_the_probe_finds_planted_faults_and_outlives_a_crash(tmp_path, capsys):
    options = shlex.split("--probe sin cos tan exp log --dtype float32,float16")
    faults, profile, table = probe(tmp_path, *options)
    assert {op: (f.status, f.aborts, f.condition) for op, f in faults.items()} == {
        "aten::sin.out": ("wrong", False, "self is not contiguous"),
        "aten::cos.out": ("failed", False, "self is float16"),
        "aten::tan.out": ("failed", True, "self is not contiguous"),
        "aten::exp.out": ("wrong", False, "an input holds a NaN"),
    }
    assert faults["aten::exp.out"].repair == "NaN"
    assert faults["aten::cos.out"].reason == "The parameter is incorrect."
    assert profile.probe["aten::log.out"][1:] == (0, 0)
    assert "aborts" in table
    assert main(["conformance", str(tmp_path / "profile.json"), "--format", "json"]) == 0
    rows = {row["op"]: row for row in json.loads(capsys.readouterr().out)["kernels"]}
    assert rows["aten::sin.out"]["right"] and rows["aten::sin.out"]["wrong"]


@pytest.mark.slow
def test_the_probe_outlives_a_hang(tmp_path):
    faults, _, _ = probe(tmp_path, "--probe", "atan", "--dtype", "float32", "--timeout", "10")
    assert faults["aten::atan.out"].reason == "it does not return"


def test_the_estimate_gives_the_shipped_mps_profile(tmp_path):
    require("yaml")
    assert main(["snapshot", "--backend", "mps", "--estimate", "-o", str(tmp_path / "p.json")]) == 0
    made, shipped = load_profile(tmp_path / "p.json"), load_profile("mps")
    assert made.estimate and "aten::mm.out" in made.kernels
    assert made.faults == shipped.faults
    assert made.kernels == shipped.kernels or made.version != shipped.version


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("snapshot --backend vulkan", "-o/--output"),
        ("snapshot --backend cpu -o p.json", "no accelerator"),
        ("snapshot --backend vulkan -o .", "it is a folder"),
        ("snapshot --import no_such_backend -o p.json", "cannot import 'no_such_backend'"),
        ("snapshot --estimate --backend vulkan -o p.json", "--estimate needs"),
        ("snapshot --probe --jobs 0 -o p.json", "above zero"),
        ("conformance nowhere.json", "no profile"),
    ],
)
def test_wrong_usage(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
