"""`opshim run`: a script in this very process, so that its input, signals and exit are its own."""

import atexit
import logging
import multiprocessing
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from opshim._base import processes
from opshim._base.patches import around
from opshim.report import Report
from opshim.script import program
from opshim.script.job import Job, Program, combined
from opshim.script.process import Process, wait_for_workers

_log = logging.getLogger(__name__)
# Its input ends when the script does, however that is ended.
_REMOVE = "import shutil; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"


def run(what: Program, deliver: Callable[[Report], None], **settings: Any) -> int:
    """Run the script, and give `deliver` its report once the process is about to end."""
    job = Job(_temporary_folder() / f"opshim-{os.urandom(8).hex()}", **settings)
    pid, stack = os.getpid(), ExitStack()
    _spool_for_workers(stack, job)

    def clean_up() -> None:
        if os.getpid() == pid:  # A script may fork by itself.
            stack.close()

    def finish() -> None:
        if os.getpid() == pid:
            wait_for_workers()
            deliver(combined([process.report(), *job.reports()]))

    atexit.register(clean_up)
    process = Process(job)
    program.prepare(what)
    # After the script's threads and its own exit handlers, which may still use the device.
    atexit.register(finish)
    try:
        program.run(what)
    except SystemExit as error:
        process.fail(error)
        raise
    except BaseException as error:
        process.fail(error)
        program.show_failure(error)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _temporary_folder() -> Path:
    try:
        return Path(tempfile.gettempdir())
    except OSError as error:  # The disk is full, which must not keep the script from running.
        _log.debug("There is no temporary folder: %s", error)
        return Path.cwd()


def _spool_for_workers(stack: ExitStack, job: Job) -> None:
    """Make the folder when the first worker starts, with a process that removes it after a kill."""
    spool = job.spool

    def make() -> None:
        try:
            spool.mkdir(mode=0o700)
            stack.callback(shutil.rmtree, spool, ignore_errors=True)
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            stack.callback(processes.end, processes.start_watchdog(_REMOVE, spool, **quiet))
        except FileExistsError:
            pass  # An earlier worker's start has made it.
        except OSError as error:
            _log.warning("The workers' reports may be lost: %s", error)

    @around(stack, multiprocessing.process.BaseProcess, "start")
    def start_worker(original: Callable[..., Any], worker: Any) -> Any:
        make()
        return original(worker)

    @around(stack, os, "system")
    @around(stack, subprocess.Popen, "__init__")
    def start_program(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if processes.JOB_VARIABLE in (kwargs.get("env") or os.environ):
            make()
        return original(*args, **kwargs)
