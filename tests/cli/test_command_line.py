"""What only a process of its own can show: imports, pipes, standard input, a live backend."""

import json
import os
import subprocess
from importlib.util import find_spec

import pytest

from opshim.cli import COMMANDS
from tests.support import ROOT, run_python, unavailable

REPORT = ROOT / "tests" / "unit" / "samples" / "report-format-1.json"


def test_help_and_the_commands_that_read_files_do_not_import_torch():
    lines = [["--help"], *([name, "--help"] for name in COMMANDS)]
    lines += [["report", str(REPORT)], ["diff", "ocl", "vulkan"], ["explain", "Error: no op here"]]
    done = run_python(
        f"""
import sys
from opshim.cli import main
for words in {lines!r}:
    try:
        status = main(words)
    except SystemExit as exit:
        status = exit.code
    assert status == 0 and "torch" not in sys.modules, words
"""
    )
    assert done.returncode == 0, done.stderr


def test_the_manual_has_every_command():
    manual = (ROOT / "docs" / "command-line.md").read_text(encoding="utf-8")
    assert [name for name in COMMANDS if f"opshim {name}" not in manual] == []


def test_a_pipe_gets_plain_text_in_its_code_page():
    done = run_python("-m", "opshim", "report", REPORT, env={"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stderr) == (0, "")
    assert "Ren\\xe9e" in done.stdout
    assert "\x1b" not in done.stdout


@pytest.mark.parametrize("format", ["table", "json"])
def test_a_reader_that_left_causes_no_traceback(format):
    reader, writer = os.pipe()
    os.close(reader)
    streams = {"capture_output": False, "stdout": writer, "stderr": subprocess.PIPE}
    done = run_python("-m", "opshim", "report", REPORT, "--format", format, **streams)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "")


def test_explain_reads_utf_16_from_standard_input():
    log = "Could not run 'aten::roll' with arguments from the 'MPS' backend.\r\n".encode("utf-16")
    done = run_python(
        "-m", "opshim", "explain", "--format", "json", input=log, encoding=None, errors=None
    )
    assert done.returncode == 0, done.stderr
    assert [(row["op"], row["backend"]) for row in json.loads(done.stdout)["ops"]] == [
        ("aten::roll", "mps")
    ]


def test_ops_of_the_live_vulkan_backend_agree_with_its_profile():
    if not find_spec("torchvulkan"):
        unavailable("torchvulkan is not installed")
    live, emulated = (
        json.loads(run_python("-m", "opshim", "ops", flag, "vulkan", "--format", "json").stdout)
        for flag in ("--backend", "--emulate")
    )
    assert (live["backend"]["emulated"], emulated["backend"]["emulated"]) == (False, True)
    assert len(live["ops"]) > 700
    assert live["ops"] == emulated["ops"]
