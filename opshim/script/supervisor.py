"""Auditing a script in a process of its own. No torch here.

That way a backend that aborts still leaves a report, the script can be ended without running any
more of it, and each profile of `--emulate all` meets a fresh script.
"""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import opshim
from opshim.errors import InputError
from opshim.report import Report
from opshim.script.job import Job, Program, combined
from opshim.script.originals import kept_originals, restore

# Imports this very opshim, and nothing from the current folder, which `-c` puts on the path.
_START = """\
import sys
sys.path[:] = [sys.argv[1], *(entry or sys.argv[2] for entry in sys.path)]
import opshim
del sys.path[0]
from opshim.script.audited import main
sys.exit(main(sys.argv[3]))"""


@dataclass
class Outcome:
    #: None if the process ended before it could start one.
    report: Report | None
    status: int
    interrupted: bool


def audit(program: Program, *, output_to_stderr: bool, **settings: Any) -> Outcome:
    """Run `program` as a `Job` with these settings. Raises InputError if they are at fault."""
    job = Job(Path(tempfile.mkdtemp(prefix="opshim-")), **settings)
    order = job.spool / "order"
    order.write_bytes(pickle.dumps((job, program)))
    home = Path(opshim.__file__).parent.parent
    command = [sys.executable, "-c", _START, str(home), str(job.spool), str(order)]
    outcome = Outcome(None, 1, interrupted=False)
    try:
        outcome.status, outcome.interrupted = _wait_for(command, 2 if output_to_stderr else None)
        if job.refusal.exists():
            raise InputError(job.refusal.read_text(encoding="utf-8"))
        if job.start_again.exists() and not job.found_none:
            return audit(program, output_to_stderr=output_to_stderr, found_none=True, **settings)
        if reports := job.reports():
            outcome.report = report = combined(reports)
            if outcome.status and not outcome.interrupted and not report.error:
                report.error = f"The script's process {describe_exit(outcome.status)}."
    finally:
        failed = outcome.status != 0 or outcome.report is None or bool(outcome.report.error)
        if _settle_files(job, finished=not (failed or job.stopped.exists())):
            shutil.rmtree(job.spool, ignore_errors=True)
    return outcome


def _wait_for(command: list[str], stdout: int | None) -> tuple[int, bool]:
    """The command's exit status, and whether the user pressed Ctrl-C."""
    # Being told to end must still lead through the restoring of files.
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    child = subprocess.Popen(command, stdout=stdout)
    try:
        return child.wait(), False
    except KeyboardInterrupt:
        # The terminal has interrupted the child too, and it is saving its report.
        try:
            return child.wait(timeout=5), True
        except subprocess.TimeoutExpired:
            return 1, True
    finally:
        child.kill()
        child.wait()
        signal.signal(signal.SIGTERM, previous)


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was ended by a signal ({signal.strsignal(-status)})"
    # Windows reports a crash as a status such as 0xC0000005.
    return f"exited with status {status:#x}" if status > 255 else f"exited with status {status}"


def _settle_files(job: Job, finished: bool) -> bool:
    """Restore or announce what the script replaced. False if a copy must be left for the user."""
    settled = True
    for path, copy in kept_originals(job.originals):
        message = f"the script ran to its end, and overwrote or removed {path}"
        if not copy.exists():
            if finished or not os.path.isfile(path):
                continue
            message = f"the script did not run to its end, and left the new checkpoint {path}"
        elif not finished:
            try:
                restore(path, copy)
                message = f"restored {path}: the script overwrote it, but did not run to its end"
            except OSError as error:
                settled = False
                message = f"cannot restore {path} ({error.strerror}): what it held is in {copy}"
        print(f"opshim: {message}", file=sys.stderr)
    return settled
