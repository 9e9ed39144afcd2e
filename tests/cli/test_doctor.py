"""`opshim doctor` on a machine where things are broken."""

import json
import os

from opshim.tools.doctor.diagnosis import Diagnosis
from opshim.tools.doctor.examination import list_patches
from tests.support import ROOT, run_python


def doctor(folder, modules, *options):
    for name, text in modules.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    env = {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
    done = run_python("-m", "opshim", "doctor", "--format", "json", *options, env=env)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def test_it_survives_backends_that_crash(tmp_path):
    modules = {
        "torch_directml.py": "import os; print('no adapter', flush=True); os.abort()",
        "pytorch_ocl.py": "raise ImportError('undefined symbol: _ZN2at')",
        "torch_toy.py": "raise SystemExit(0)",
        "torch_toy-1.5.dist-info/METADATA": "Name: torch_toy\nVersion: 1.5\n",
        "torch_toy-1.5.dist-info/entry_points.txt": "[torch.backends]\ntoy = torch_toy:load\n",
    }
    facts = doctor(tmp_path, modules, "--timeout", "500")
    problems = {backend["name"]: backend.get("problem") for backend in facts["backends"]}
    assert "crashed" in problems["directml"]
    assert "no adapter" in problems["directml"]
    assert problems["ocl"] == "ImportError: undefined symbol: _ZN2at"
    assert problems["torch_toy"]
    assert not {"directml", "ocl", "torch_toy"} & set(facts["usable"])
    advice = " ".join(facts["advice"])
    assert "works with torch 2.4.1" in advice
    assert "TORCH_DEVICE_BACKEND_AUTOLOAD=0" in advice
    if os.environ.get("CI"):
        assert {"vulkan", "opencl:0"} <= set(facts["usable"])
    assert max(map(len, Diagnosis(facts).to_text().splitlines())) <= 80


def test_it_survives_a_torch_and_a_driver_that_hang(tmp_path):
    hang = "import time; time.sleep(600)"
    facts = doctor(tmp_path, {"torch.py": hang, "pyopencl.py": hang}, "--timeout", "1")
    assert facts["torch"]["problem"] == facts["opencl"]["problem"] == "it gave no answer in 1 s"
    text = " ".join(Diagnosis(facts).to_text().split())
    assert "No answer in time: torch, OpenCL." in text and "--timeout" in text
    assert "pip" not in text


def test_a_slow_backend_is_not_called_broken():
    slow = {"problem": "it gave no answer in 60 s", "timed_out": True}
    package = {"name": "directml", "package": "torch-directml", "version": "0.2.5"}
    facts = {
        "opshim": "0.1.0",
        "python": "3.12.1",
        "platform": "Windows-11",
        "torch": {"version": "2.4.1", "embeds": False},
        "backends": [package | slow | {"loads_with_torch": False}],
        "opencl": {"pyopencl": "2025.1", "devices": []},
    }
    text = " ".join(Diagnosis(facts).to_text().split())
    assert "No answer in time: directml." in text and "--timeout" in text
    assert not [word for word in ("pip", "not work", "No device") if word in text]


def test_a_bare_windows_machine_is_told_what_to_install():
    facts = {
        "opshim": "0.1.0",
        "python": "3.12.1",
        "platform": "Windows-11",
        "torch": {"version": "2.13.0", "embeds": True},
        "backends": [],
        "opencl": {"pyopencl": "2025.1", "devices": []},
    }
    text = " ".join(Diagnosis(facts).to_text().split())
    assert "No device to use" in text
    assert "pip install torch-directml" in text
    assert "install its maker's driver" in text


def test_it_lists_the_changes_to_torch():
    patches = list_patches(500, usable=[])
    assert "torch.Generator" in patches["changes"]["opshim.compat.generators"]
    assert "torch.Tensor.to" in patches["changes"]["opshim.script.redirect"]
