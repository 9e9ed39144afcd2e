"""The kernels' own tests under Oclgrind, which sees every race and every access out of bounds."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, unavailable

HERE = Path(__file__).parent
GENERATORS = [f"test_{n}.py" for n in ("pointwise", "optimizers", "random", "copies", "training")]
FAMILIES = [f"test_{n}.py" for n in ("reductions", "indexing", "images", "gpu_paths")]
QUICK = "unaligned or (clipping and 2) or transpose or (making and cat) or GRUCell or LSTMCell"
QUICK += " or dropout or (any_strides and (17 or 13))"
# Whole models would take hours, and the runtime's tests are about no kernel.
TOO_LONG = "not (workload or hugging or thousand or threads or every_dtype_and_overload)"


def simulate(tmp_path, *arguments):
    """Runs Python, and returns what the simulator found."""
    oclgrind = shutil.which("oclgrind") or unavailable("Oclgrind is not installed")
    log = tmp_path / "oclgrind.log"
    checks = ["--data-races", "--check-api", "--local-mem-size", "49152"]  # as much as a GPU has
    command = [oclgrind, *checks, "--log", log, sys.executable, *arguments]
    done = subprocess.run(
        command, cwd=ROOT, capture_output=True, encoding="utf-8", errors="replace"
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
    return log.read_text(encoding="utf-8")[:4000]


def simulate_tests(tmp_path, names, selection):
    files = [HERE / name for name in names]
    return simulate(
        tmp_path, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", selection, *files
    )


@pytest.fixture(autouse=True)
def the_simulators_device(monkeypatch):
    monkeypatch.delenv("PYOPENCL_CTX", raising=False)


def test_the_simulator_sees_an_overrun_by_one_element(tmp_path):
    code = """
import torch, opshim
from opshim.impls.opencl.runtime.api import source_program

x = torch.empty(3, device=opshim.device("opencl"))
source = "__kernel void k(OUT(float, x)) { if (!get_global_id(0)) x[3] = 1; }"
source_program(source).each("k", 1, x)
x.cpu()
"""
    assert "Invalid write of size 4" in simulate(tmp_path, "-c", code)


def test_the_generators(tmp_path):
    assert not simulate_tests(tmp_path, GENERATORS, QUICK)


def test_shared_rows_sorted_scatters_and_bad_indices(tmp_path):
    selection = "layer_norm or max_pool or sorted_scatter or out_of_range"
    assert not simulate_tests(tmp_path, ["test_gpu_paths.py", "test_indexing.py"], selection)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*GENERATORS, *FAMILIES, "products"])
def test_all_of_a_family(tmp_path, name):
    assert not simulate_tests(tmp_path, [name], TOO_LONG)
