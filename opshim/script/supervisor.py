"""Auditing a script in a process of its own. No torch here.

That way a backend that aborts still leaves a report, the script can be ended without running any
more of it, and each profile of `--emulate all` meets a fresh script.
"""

import math
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opshim._base import processes
from opshim._base.errors import InputError
from opshim._base.logs import ignoring
from opshim.report import Report, Row
from opshim.script.job import Job, Program, combined
from opshim.script.originals import kept_originals

# The path's first entry is for the script's folder to take.
_AUDIT = """\
if not getattr(sys.flags, "safe_path", False): sys.path.insert(0, sys.argv[1])
from opshim.script.audited import main; sys.exit(main(sys.argv[2]))
"""
# Its input ends when the supervisor does.
_WATCH = "sys.stdin.read(); from opshim.script.supervisor import clean_up; clean_up(*sys.argv[1:])"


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
    outcome = Outcome(None, 1, interrupted=False)
    with ExitStack() as stack:
        try:
            stdout = 2 if output_to_stderr else None
            child = processes.start(_AUDIT, job.spool, order, inherit_path=False, stdout=stdout)
            outcome.status, outcome.interrupted = _wait_for(child, job, stack)
            if job.refusal.exists():
                raise InputError(job.refusal.read_text(encoding="utf-8"))
            if reports := job.reports():
                outcome.report = report = combined(reports)
                if outcome.status and not outcome.interrupted and not report.error:
                    _record_death(report, job, outcome.status)
            start_again = job.start_again.exists() and not job.found_none
        finally:
            failed = outcome.status != 0 or outcome.report is None or bool(outcome.report.error)
            _settle_files(job, finished=not (failed or job.stopped.exists()))
    if start_again:
        return audit(program, output_to_stderr=output_to_stderr, found_none=True, **settings)
    return outcome


def _record_death(report: Report, job: Job, status: int) -> None:
    """Say how the process ended, and in which op, if a kernel took it down."""
    ending = f"process {processes.describe_exit(status)}"
    op = job.in_flight.read_bytes().rstrip(b"\0").decode(errors="replace")
    report.error = f"The script's {ending}{f' while {op} was running' if op else ''}."
    report.stopped_in = op
    row = Row(op, "failed", "none", 1, reason=f"the {ending}")
    if op and all(known.key != row.key for known in report.ops):
        report.ops.append(row)


def _wait_for(child: subprocess.Popen[bytes], job: Job, stack: ExitStack) -> tuple[int, bool]:
    """The child's exit status, and whether the user interrupted it.

    Until `stack` is closed, the files are restored however this process is ended.
    """
    try:
        processes.raise_on_signals(stack)
        watchdog = processes.start_watchdog(_WATCH, job.spool, child.pid, stdout=subprocess.DEVNULL)
        stack.enter_context(watchdog)
        stack.callback(processes.end, watchdog)  # Before its input is closed.
        processes.wait(child, math.inf)
        return child.returncode, False
    except KeyboardInterrupt:
        # The terminal has interrupted the child too, and it is saving its report.
        status = processes.wait(child, 5)
        return 1 if status is None else status, True
    finally:
        processes.end(child)


def clean_up(spool: str, pid: str) -> None:
    """The watchdog's work: end the script, and put back what it replaced."""
    with ignoring(OSError):
        os.kill(int(pid), getattr(signal, "SIGKILL", signal.SIGTERM))
        time.sleep(0.5)  # It is not this process's child, so its end cannot be waited for.
    _settle_files(Job(Path(spool)), finished=False)


def _settle_files(job: Job, finished: bool) -> None:
    """Restore or announce what the script replaced, and remove the copies if all went well."""
    settled = True
    for path, copy in kept_originals(job.originals):
        message = f"the script ran to its end, and overwrote or removed {path}"
        if not copy.exists():
            if finished or not os.path.isfile(path):
                continue
            message = f"the script did not run to its end, and left the new checkpoint {path}"
        elif not finished:
            try:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                shutil.copy2(copy, path)
                message = f"restored {path}: the script overwrote it, but did not run to its end"
            except OSError as error:
                settled = False
                message = f"cannot restore {path} ({error.strerror}): what it held is in {copy}"
        with ignoring(OSError):  # The terminal may be gone.
            print(f"opshim: {message}", file=sys.stderr)
    if settled:
        shutil.rmtree(job.spool, ignore_errors=True)
