"""The real torch-directml wheel, which brings PyPI's torch 2.4.1 (5 GB). No adapter is needed.

Each test has its own process, since DirectML crashes at its first use where there is no adapter.
"""

import importlib.util
import os
from pathlib import Path

import pytest

from tests.support import run_python

SPEC = importlib.util.find_spec("torch_directml")
pytestmark = pytest.mark.skipif(SPEC is None, reason="torch-directml is not installed")


def run(*arguments):
    # On Linux the wheel does not find its own libraries.
    folders = [str(Path(SPEC.origin).parent), os.environ.get("LD_LIBRARY_PATH", "")]
    return run_python(*arguments, env={"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))})


def passes(code):
    done = run(f"import torch, opshim\n{code}\nprint('passed')")
    assert (done.returncode, done.stdout.strip()) == (0, "passed"), done.stderr


def test_its_table_equals_the_shipped_profile():
    passes("""
import torch_directml
from opshim.backends import live
backend = live.backend_of("privateuseone")
profile = backend.profile
assert (backend.name, backend.version) == ("directml", profile.version)
assert backend.kernels() == profile.kernels, backend.kernels() ^ profile.kernels
assert backend.autograd_kernels() == profile.autograd_kernels
assert backend.has_fallback() == profile.fallback
""")


@pytest.mark.parametrize("trace", [True, False])
def test_the_patch_installs_and_removes_itself(trace):
    passes(f"""
import torch_directml
from opshim._torch.dispatcher import registered
def tables():
    keys = "PrivateUse1", "AutogradPrivateUse1", "AutocastPrivateUse1", "BackendSelect"
    return [registered(key) for key in keys], dict(vars(torch.privateuseone))
before = tables()
with opshim.patch(trace={trace}) as session:
    assert "aten::lgamma.out" in tables()[0][0] - before[0][0]
    with torch.inference_mode():
        assert torch.ones(2).mul_(0.5).sum().item() == 1
assert tables() == before
assert session.report.backend["name"] == "directml"
""")


@pytest.fixture(scope="module")
def _no_adapter():
    if not run("import sys, torch_directml as d; sys.exit(not d.is_available())").returncode:
        pytest.skip("this machine has an adapter")


@pytest.mark.usefixtures("_no_adapter")
@pytest.mark.parametrize("start", ["", "import torch_directml"])
def test_no_adapter_is_a_clear_error(start):
    passes(f"""{start}
try:
    opshim.device("directml")
except opshim.DeviceError as error:
    assert "no usable DirectX 12 adapter" in str(error), error
else:
    raise SystemExit("no error")
assert opshim.device().type == "cpu"
""")
