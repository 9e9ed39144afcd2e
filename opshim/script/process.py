"""One process of a job: its device, its patch, the redirection, and the report that it leaves."""

import atexit
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from multiprocessing import process, spawn
from typing import Any

import torch

import opshim
from opshim._base.errors import InputError
from opshim._base.logs import ignoring
from opshim._base.patches import around, replace
from opshim._torch.python_device import slot_is_taken
from opshim.backends import registry
from opshim.report import Report, Row
from opshim.script import children, compiling
from opshim.script.job import Job
from opshim.script.originals import keep_originals
from opshim.script.program import describe_failure
from opshim.script.steering import steer
from opshim.script.stopping import StepLimit
from opshim.session.auditing import audit_options
from opshim.session.in_flight import raised_in

_SECONDS_BETWEEN_SAVES = 0.5


class Process:
    """Sets this process up for a job. It stays so until the process ends."""

    def __init__(self, job: Job, *, is_worker: bool = False) -> None:
        self.job = job
        self.error: str | None = None
        self._stopped_in = ""
        self.notes: list[str] = []
        self.device = self._open_device(quiet=is_worker)
        self._stack = stack = ExitStack()
        options = audit_options(job.options, self.device) if job.is_audit else job.options
        self._session = stack.enter_context(opshim.patch(report=False, **options))
        atexit.register(stack.close)
        self._start_counting(inherited=None)
        self._saving = threading.RLock()
        if hasattr(os, "register_at_fork"):
            # A child would inherit the locks that a save in progress holds, and wait for ever.
            os.register_at_fork(
                before=self._saving.acquire,
                after_in_parent=self._saving.release,
                after_in_child=self._saving.release,
            )

        self.adoption = steer(stack, self.device)
        if job.compiles:
            compiling.install(stack, self.device)
        self._answer_for_opshim()
        self._follow_workers()
        self.limit = None if job.steps is None else StepLimit(stack, job, self._save_last)
        if job.is_audit:
            keep_originals(stack, job.originals)
        if job.is_audit or is_worker:
            self._keep_saving()

    def report(self) -> Report:
        report = self._session.report
        rows = [self._since_fork(row) for row in report.ops]
        adopted = self.adoption.notes() if self.adoption else []
        return dataclasses.replace(
            report,
            ops=[row for row in rows if row.calls],
            notes=[*self.notes, *adopted, *report.notes],
            error=self.error or report.error,
            stopped_in=self._stopped_in,
        )

    def fail(self, error: BaseException) -> None:
        """Note the exception that ended the script."""
        self.error = describe_failure(error)
        self._stopped_in = raised_in(error) if isinstance(error, Exception) else ""

    def save(self) -> None:
        """Leave the report where the job's first process will look for it."""
        with self._saving:
            if self.job.spool.is_dir():
                self.report().save(self._path)

    def _save_last(self, note: str | None) -> None:
        self.notes += [note] if note else []
        self.save()

    def _open_device(self, quiet: bool) -> torch.device:
        job = self.job
        if job.emulate is not None:
            return opshim.emulate(job.emulate)
        device = opshim.device("cpu" if job.found_none else job.backend)
        if device.type != "cpu" or (job.backend is not None and not job.is_audit):
            return device
        if job.backend is not None:
            raise InputError("the CPU has no gaps to audit: name an accelerator, or use --emulate")
        if job.is_audit and slot_is_taken():  # By a backend that is installed but has no driver.
            job.start_again.touch()
            raise SystemExit
        instead = "emulating DirectML" if job.is_audit else "running on the CPU"
        if not quiet:
            hint = "choose with --backend or --emulate"
            print(f"opshim: no accelerator found, so {instead} ({hint})", file=sys.stderr)
        if job.is_audit:
            self.notes.append("No accelerator was found, so DirectML was emulated.")
            return opshim.emulate("directml")
        return device

    def _answer_for_opshim(self) -> None:
        """A script that already uses opshim gets the command's device too."""
        asked_for = self.job.backend or self.job.emulate
        if not asked_for and self.device.type == "cpu":
            return  # The process still has room for whichever device the script opens.

        @around(self._stack, opshim, "device")
        def device(original: Callable[..., Any], name: Any = None) -> torch.device:
            return original(name) if str(name) == "cpu" else self.device

        if asked_for or self.device.type != "emulated":
            replace(self._stack, opshim, "emulate", lambda *args, **kwargs: self.device)

    def _start_counting(self, inherited: Report | None) -> None:
        self._pid = os.getpid()
        # The time keeps apart two workers that are given the same process id in turn.
        self._path = self.job.spool / f"{time.time_ns()}-{self._pid}.json"
        self._inherited = {row.key: row for row in inherited.ops} if inherited else {}

    def _since_fork(self, row: Row) -> Row:
        old = self._inherited.get(row.key)
        if old is None:
            return row
        return dataclasses.replace(
            row,
            calls=row.calls - old.calls,
            seconds=max(0.0, row.seconds - old.seconds),
            bytes_copied=row.bytes_copied - old.bytes_copied,
        )

    def _keep_saving(self) -> None:
        """Save now and then, so that a process which aborts or is killed still leaves a report."""

        def loop() -> None:
            while True:
                time.sleep(_SECONDS_BETWEEN_SAVES)
                # The script may be adding a row just now, or the job may have ended.
                with self._saving, ignoring(RuntimeError, InputError):
                    self._save_if_wanted()
                if self.limit is not None:
                    self.limit.follow_workers(patient=True)

        if self.job.is_audit:
            self._save_if_wanted()
        threading.Thread(target=loop, name="opshim report", daemon=True).start()

    def _save_if_wanted(self) -> None:
        # A DataLoader starts workers for every epoch, and they have nothing to tell.
        if process.parent_process() is None or self.report().ops:
            self.save()

    def _follow_workers(self) -> None:
        stack = self._stack
        loaded = [module for module in registry.packages() if module in sys.modules]
        if self.job.children:
            children.hand_over(stack, self.job, loaded)
        else:
            children.withhold(stack)

        @around(stack, spawn, "get_preparation_data")
        def prepare(original: Callable[..., Any], name: str) -> dict[str, Any]:
            # A spawned worker unpickles this before it imports the script.
            return {"opshim": _WorkerSetup(self.job, loaded), **original(name)}

        @around(stack, process.BaseProcess, "_bootstrap")
        def work(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            try:
                if os.getpid() != self._pid:
                    self._start_counting(inherited=self._session.report)
                    if not _is_data_loader(args[0]):
                        self._keep_saving()
                return original(*args, **kwargs)
            finally:
                with ignoring(InputError):
                    self._save_if_wanted()

        if self.job.is_audit:

            @around(stack, os, "_exit")
            def leave(original: Callable[[int], None], status: int) -> None:
                try:
                    if os.getpid() == self._pid:
                        self._save_if_wanted()
                finally:
                    original(status)


def wait_for_workers() -> None:
    """As multiprocessing does at exit, but before their reports are read."""
    for child in process.active_children():
        if not child.daemon:
            child.join()


def _is_data_loader(worker: Any) -> bool:
    return getattr(worker._target, "__module__", "").startswith("torch.utils.data")


@dataclasses.dataclass
class _WorkerSetup:
    job: Job
    #: The backend's package, which the first process has found safe to import.
    packages: list[str]

    def __reduce__(self) -> tuple[Any, ...]:
        return _start_worker, (self.job, self.packages)


_workers: list[Process] = []


def _start_worker(job: Job, packages: list[str]) -> None:
    for package in packages:
        import_module(package)  # Or each DataLoader worker would try DirectML in a process first.
    _workers.append(Process(job, is_worker=True))


def join_job() -> None:
    """Make this process, which a script has started as a program, a worker of that script's job."""
    _start_worker(*children.inherited())
    atexit.register(_save_at_exit, _workers[-1], os.getpid())


def _save_at_exit(worker: Process, pid: int) -> None:
    if os.getpid() == pid:
        with ignoring(InputError):  # The job may have ended first.
            worker.save()
