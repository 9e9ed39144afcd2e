"""The kernels' own tests under Oclgrind, which sees every race and every access out of bounds."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, unavailable

HERE = Path(__file__).parent
QUICK = "test_foreach or clipping or any_strides or dropout or transpose or making or cells"
# Whole models would take hours, and the runtime's tests are about no kernel.
TOO_LONG = "not (workload or hugging or thousand or threads or every_dtype_and_overload)"


def simulate(tmp_path, files, selection):
    oclgrind = shutil.which("oclgrind") or unavailable("Oclgrind is not installed")
    log = tmp_path / "oclgrind.log"
    command = [oclgrind, "--data-races", "--check-api", "--log", log, sys.executable, "-m"]
    command += ["pytest", "-q", "-p", "no:cacheprovider", "-k", selection]
    command += [HERE / f"test_{name}.py" for name in files]
    done = subprocess.run(
        command, cwd=ROOT, capture_output=True, encoding="utf-8", errors="replace"
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
    assert log.read_text(encoding="utf-8")[:4000] == ""


@pytest.fixture(autouse=True)
def the_simulators_device(monkeypatch):
    monkeypatch.delenv("PYOPENCL_CTX", raising=False)


def test_the_generators(tmp_path):
    simulate(tmp_path, ["pointwise", "optimizers", "random", "copies", "training"], QUICK)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pointwise", "optimizers", "random", "copies", "training"])
def test_all_of_a_family(tmp_path, name):
    simulate(tmp_path, [name], TOO_LONG)
