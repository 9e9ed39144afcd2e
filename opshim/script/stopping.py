"""Ending an audited script after a few optimizer steps.

The process leaves at once. An exception would run the script's `finally` and `except` blocks,
which is where people save their model, and a bare `except:` would swallow it.
"""

import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from traceback import walk_stack
from types import FrameType
from typing import Any, NoReturn
from weakref import WeakSet

from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from opshim._base.logs import ignoring
from opshim._base.patches import around, record
from opshim._base.processes import INTERRUPTS
from opshim.report.text import count
from opshim.script.job import Job

INTERRUPTED = 130
# How long the other ranks get to reach the same step as the first one that stopped.
_SECONDS_FOR_OTHER_WORKERS = 10


class StepLimit:
    def __init__(self, stack: ExitStack, job: Job, save: Callable[[str | None], None]) -> None:
        self._job, self._save = job, save
        self._steps = 0
        self._noticed: float | None = None
        self._idle: WeakSet[Optimizer] = WeakSet()
        hook = register_optimizer_step_post_hook(self._count)
        record(stack, "optimizer step post-hook", hook.remove)
        for number in INTERRUPTS:
            before = signal.signal(number, self._interrupt)
            record(stack, f"the {number.name} handler", signal.signal, number, before)

        @around(stack, Optimizer, "__init__")
        def track(original: Callable[..., Any], optimizer: Optimizer, *a: Any, **k: Any) -> None:
            original(optimizer, *a, **k)
            self._idle.add(optimizer)

        @around(stack, multiprocessing.process.BaseProcess, "join")
        def join(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            self.follow_workers(patient=False)

    def lift(self) -> None:
        """Stop counting: the caller takes the steps itself."""
        self._steps = -sys.maxsize

    def follow_workers(self, patient: bool) -> None:
        """Stop if the workers have, rather than go on as if they had finished training."""
        if multiprocessing.parent_process() is not None or not self._job.stopped.exists():
            return
        self._noticed = self._noticed or time.monotonic()
        if patient:
            due = time.monotonic() - self._noticed > _SECONDS_FOR_OTHER_WORKERS
        else:
            due = not multiprocessing.active_children()
        if due:
            self._stop(None, 0)

    def _count(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._idle.discard(optimizer)
        if _is_within_a_step(sys._getframe(1)):
            return
        self._steps += 1
        if self._steps == self._job.steps:
            note = f"The script was stopped after {count(self._steps, 'optimizer step')}."
            if self._idle:
                note += f" {count(len(self._idle), 'optimizer')} had taken none: raise --steps."
            self._stop(note, 0)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        self._stop("The script was interrupted.", INTERRUPTED)

    def _stop(self, note: str | None, status: int) -> NoReturn:
        try:
            self._job.stopped.touch()
            self._save(note)
            for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
                with ignoring(Exception):
                    stream.flush()  # type: ignore[union-attr]
            for child in multiprocessing.active_children():
                child.terminate()
            # Frees semaphores and sockets. It may wait for a queue that nobody reads any more.
            finalizers = multiprocessing.util._run_finalizers  # type: ignore[attr-defined]
            cleaner = threading.Thread(target=finalizers, args=(0,), daemon=True)
            cleaner.start()
            cleaner.join(1)
        finally:
            os._exit(status)


def _is_within_a_step(step: FrameType) -> bool:
    """Whether an optimizer's step was called by that of a subclass or a wrapper."""
    return sum(frame.f_code is step.f_code for frame, _ in walk_stack(step)) > 1
