"""The commands, as Windows processes on the real backend."""

import json
import re

import torch_directml

from opshim.backends.profile import load_profile
from tests.support import ROOT, run_python

ADAPTER = torch_directml.device_name(torch_directml.default_device()).strip("\0 ")


def opshim(*arguments, **options):
    done = run_python("-m", "opshim", *arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_audit_finds_the_backend_and_the_gaps_of_the_example():
    done = opshim("audit", "examples/classifier.py", "--format", "json", cwd=ROOT)
    report = json.loads(done.stdout)
    backend = report["backend"]
    assert (backend["name"], backend["emulated"], backend["device"]) == ("directml", False, ADAPTER)
    assert not report["error"]
    routes = {row["op"]: row["route"] for row in report["ops"]}
    assert routes["aten::_thnn_fused_lstm_cell"] == "decomposition"


def test_run_trains_a_script_that_was_written_for_cuda():
    script = ("examples/classifier.py", "--steps", "10")
    done = opshim("run", *script, cwd=ROOT)
    assert "directml" in done.stderr and "(emulated)" not in done.stderr
    (got,), (expected,) = (
        re.findall(r"loss (\S+)", each.stdout) for each in (done, run_python(*script, cwd=ROOT))
    )
    assert abs(float(got) - float(expected)) < 0.01


def test_doctor_finds_the_adapter():
    facts = json.loads(opshim("doctor", "--format", "json", "--timeout", "300").stdout)
    (backend,) = facts["backends"]
    assert "directml" in facts["usable"]
    assert backend["device"] == ADAPTER
    assert backend["kernels"] == len(load_profile("directml").kernels)
    assert "uninstall" not in " ".join(facts["advice"])


def test_the_probe_finds_a_true_fault_and_clears_sound_kernels(tmp_path):
    options = ["--dtype", "float32", "--samples", "2", "-o", tmp_path / "profile.json"]
    entries = ["add", "nn.functional.gelu"]
    opshim("snapshot", "--backend", "directml", "--probe", *entries, *options)
    profile = load_profile(tmp_path / "profile.json")
    assert profile.kernels == load_profile("directml").kernels
    # A sum of ordinary tensors is sound. Only mixed dtypes and high ranks get rules.
    assert profile.probe["aten::add.out"][0]
    conditions = [c for f in profile.faults if f.op == "aten::add.out" for c in f.when or [None]]
    assert conditions and all(c.min_rank or c.dtype_unlike or c.promotes for c in conditions)
    # It reads strided arguments as if they were contiguous.
    right, _, wrong = profile.probe["aten::gelu_backward.grad_input"]
    assert right and wrong, profile.probe
