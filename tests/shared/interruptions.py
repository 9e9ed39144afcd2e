"""An audit that is ended from outside leaves the user's files as they were."""

import json
import signal

from tests.support import run_python

# It overwrites a checkpoint, says so, and would then go on for ten minutes.
SCRIPT = """
import pathlib, time, torch
torch.save(torch.ones(2).cuda().erfinv().cpu(), "best.pt")
time.sleep(2)
pathlib.Path("saved").touch()
time.sleep(600)
"""

COMMAND = """
import os, signal, sys, threading, time
from opshim.cli import main

def end():
    while not os.path.exists("saved"):
        time.sleep(0.1)
    {ending}

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
threading.Thread(target=end, daemon=True).start()
sys.exit(main(["audit", "script.py", "--format", "json", *sys.argv[1:]]))
"""


def ended_audit(folder, ending, *options):
    (folder / "script.py").write_text(SCRIPT, encoding="utf-8")
    (folder / "best.pt").write_bytes(b"trained for a week")
    # The script holds the pipes, so this returns only once it has been ended too.
    done = run_python(COMMAND.format(ending=ending), *options, cwd=folder, timeout=300)
    assert (folder / "best.pt").read_bytes() == b"trained for a week", done.stderr
    assert "restored" in done.stderr and "Traceback" not in done.stderr
    return done


def check_interrupt(folder, name, *options):
    done = ended_audit(folder, f"signal.raise_signal(signal.{name})", *options)
    assert done.returncode == 130, done.stderr
    assert any("erfinv" in row["op"] for row in json.loads(done.stdout)["ops"])


def check_kill(folder, *options):
    number = int(getattr(signal, "SIGKILL", signal.SIGTERM))  # On Windows, TerminateProcess.
    assert ended_audit(folder, f"os.kill(os.getpid(), {number})", *options).returncode
