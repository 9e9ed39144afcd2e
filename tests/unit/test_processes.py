"""The launcher of child processes."""

import os
import signal
import sys
from contextlib import ExitStack

import pytest

import opshim
from opshim._base import processes


@pytest.mark.parametrize("first", ["", "{cwd}", "elsewhere"])
@pytest.mark.parametrize("inherit_path", [True, False])
def test_a_file_in_the_current_folder_hides_no_module(tmp_path, monkeypatch, first, inherit_path):
    (tmp_path / "random.py").write_text("", encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [first.format(cwd=os.getcwd()), *filter(None, sys.path)])
    code = "import random; random.seed(0); print(opshim.__file__ == sys.argv[1], sys.argv[2:])"
    done = processes.run(code, opshim.__file__, "a b", seconds=60, inherit_path=inherit_path)
    assert done == (0, "True ['a b']")


def test_a_child_that_hangs_is_ended():
    assert processes.run("import time; time.sleep(600)", seconds=0.2) == (None, "")


def test_the_status_and_last_line_come_back():
    code = r"import os; os.write(2, b'first\nbad \xff\n'); sys.exit(3)"
    assert processes.run(code, seconds=60) == (3, "bad \ufffd")


def test_termination_raises_until_the_stack_closes():
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit), ExitStack() as stack:
        processes.raise_on_signals(stack)
        signal.raise_signal(signal.SIGTERM)
    assert signal.getsignal(signal.SIGTERM) is before
