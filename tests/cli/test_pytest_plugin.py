"""`pytest --opshim`, run on a small project."""

import pytest

from opshim.report import Report
from tests.support import run_python

PROJECT = """
import pytest, torch

@pytest.mark.parametrize("n", [1, 2])
def test_gap(device, opshim_device, n):
    x = torch.rand(3)
    assert device == opshim_device and device.type != "cpu"
    torch.testing.assert_close(x.to(device).erfinv().cpu(), x.erfinv())

def test_that_fails(device):
    assert torch.ones(1, device=device).item() == 2
"""


@pytest.fixture
def run_pytest(tmp_path):
    def run(tests, *options):
        (tmp_path / "test_project.py").write_text(tests, encoding="utf-8")
        # By its module, so that this works whether or not opshim is installed.
        words = ["-m", "pytest", "-p", "opshim.pytest_plugin", *options]
        return run_python(*words, cwd=tmp_path, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})

    return run


def test_tests_run_patched_with_one_report(run_pytest, tmp_path):
    options = "--opshim=directml", "--opshim-report=out/r.json", "--opshim-verify=once"
    done = run_pytest(PROJECT, "-Werror", *options)
    assert "once for each kind of call" in done.stdout
    assert done.returncode == 1, done.stdout + done.stderr
    assert "1 failed, 2 passed" in done.stdout
    assert (done.stdout + done.stderr).count("opshim report: directml") == 1
    (gap,) = (row for row in Report.load(tmp_path / "out/r.json").gaps if "erfinv" in row.op)
    assert (gap.op, gap.calls) == ("aten::erfinv.out", 2)


def test_it_is_inert_unless_asked_for(run_pytest):
    tests = """
import sys, pytest

def test_nothing_changed(request):
    assert {name for name in sys.modules if name.startswith(("torch", "opshim", "rich"))} == {
        "opshim", "opshim._base", "opshim._base.errors", "opshim._base.package",
        "opshim.pytest_plugin",
    }
    with pytest.raises(pytest.FixtureLookupError):
        request.getfixturevalue("device")

def test_its_own_fixture_is_the_cpu(opshim_device):
    assert opshim_device.type == "cpu"
"""
    done = run_pytest(tests)
    assert done.returncode == 0, done.stdout
    assert "opshim" not in done.stdout.split("collected")[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--opshim=directmll"], "unknown backend"),
        (["--opshim=ocl", "--opshim-report=r.pdf"], "cannot tell a format"),
        (["--opshim-report=r.json"], "needs --opshim"),
    ],
)
def test_a_bad_option_is_a_usage_error(run_pytest, options, message):
    done = run_pytest(PROJECT, *options)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert message in done.stderr
    assert "Traceback" not in done.stderr
