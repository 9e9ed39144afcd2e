"""`opshim run`: a script in this very process, so that its input, signals and exit are its own."""

import atexit
import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opshim.report import Report
from opshim.script import program
from opshim.script.job import Job, Program, combined
from opshim.script.process import Process


def run(what: Program, deliver: Callable[[Report], None], **settings: Any) -> int:
    """Run the script, and give `deliver` its report once the process is about to end."""
    job = Job(Path(tempfile.mkdtemp(prefix="opshim-")), **settings)
    pid = os.getpid()

    def clean_up() -> None:
        if os.getpid() == pid:  # A script may fork by itself.
            shutil.rmtree(job.spool, ignore_errors=True)

    def finish() -> None:
        if os.getpid() != pid:
            return
        for child in multiprocessing.active_children():
            if not child.daemon:
                child.join()
        deliver(combined([process.report(), *job.reports()]))

    atexit.register(clean_up)
    process = Process(job)
    program.prepare(what)
    # After the script's threads and its own exit handlers, which may still use the device.
    atexit.register(finish)
    try:
        program.run(what)
    except SystemExit as error:
        process.error = program.describe_failure(error)
        raise
    except BaseException as error:
        process.error = program.describe_failure(error)
        program.show_failure(error)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0
