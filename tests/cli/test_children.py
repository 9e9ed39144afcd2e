"""The Python programs that a script starts follow it onto the device."""

import os

import pytest

from opshim.report import Report
from tests.support import rows, run_python

PARENT = """
import os, subprocess, sys

def run(code, **options):
    subprocess.run([sys.executable, "-c", code], check=True, **options)

run("import sys; print(sys.own, {'opshim', 'torch'} & set(sys.modules))")
if sys.argv[1:]:
    # A backend's package comes first, and the script has a path of its own for the child.
    path = os.environ["PYTHONPATH"].partition(os.pathsep)[2]
    code = "import torch_directml, torch; print(torch.ones(2).cuda().erfinv().device)"
    run(code, env={**os.environ, "PYTHONPATH": path})
else:
    run("import os; print('OPSHIM_JOB' in os.environ)")
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.own = 1", encoding="utf-8")
    (tmp_path / "a.py").write_text(PARENT, encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)

    def run(*arguments):
        done = run_python("-m", "opshim", "run", "--emulate", "ocl", *arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return run


def test_a_child_gets_the_device_and_one_without_torch_loads_nothing(run, tmp_path):
    assert run("-o", "r.json", "a.py", "compute") == ["1 set()", "emulated:0"]
    assert [row.calls for row in rows(Report.load(tmp_path / "r.json"), op="aten::erfinv.out")] == [
        1
    ]


def test_a_flag_leaves_the_children_alone(run):
    assert run("--no-children", "a.py") == ["1 set()", "False"]


@pytest.mark.slow
def test_the_ranks_of_torchrun_join_one_report(run, tmp_path):
    (tmp_path / "b.py").write_text("import torch; torch.ones(2).cuda().erfinv()", encoding="utf-8")
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--master-addr",
        "127.0.0.1",
    ]
    run("-o", "r.json", *launcher, "b.py")
    assert [row.calls for row in rows(Report.load(tmp_path / "r.json"), op="aten::erfinv.out")] == [
        2
    ]
