"""The process in which an audited script runs. `supervisor` starts it."""

import atexit
import faulthandler
import pickle
from pathlib import Path

from opshim._base.errors import DeviceError, InputError
from opshim.script import model_file, program
from opshim.script.job import Job, Program
from opshim.script.process import Process, wait_for_workers
from opshim.session import in_flight


def main(order: str) -> int:
    job: Job
    what: Program
    job, what = pickle.loads(Path(order).read_bytes())
    # DirectML aborts the process on some inputs. This shows the line that it happened on.
    faulthandler.enable()
    in_flight.write_to(job.in_flight)
    try:
        process = Process(job)
        program.prepare(what)
    except (InputError, DeviceError) as error:
        return _refuse(job, error)
    # After the script's threads and its own exit handlers.
    atexit.register(_finish, process)
    try:
        if what.inputs:
            model_file.audit(what, process)
        else:
            program.run(what)
            model_file.require_inputs(what, process)
    except model_file.UsageError as error:
        return _refuse(job, error)
    except BaseException as error:
        process.fail(error)
        if not isinstance(error, SystemExit):
            program.show_failure(error)
    return 0


def _refuse(job: Job, error: Exception) -> int:
    job.refusal.write_text(str(error), encoding="utf-8", errors="backslashreplace")
    return 2


def _finish(process: Process) -> None:
    wait_for_workers()
    process.save()
