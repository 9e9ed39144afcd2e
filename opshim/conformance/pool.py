"""Hands entries to worker processes, and outlives a worker that crashes or hangs."""

import contextlib
import json
import queue
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict
from typing import Any

from opshim._base import processes
from opshim._base.errors import DeviceError, InputError
from opshim._base.logs import ignoring
from opshim.conformance import reasons
from opshim.conformance.results import Outcome, Plan, Results

_START_SECONDS = 600.0
_RUN_MODULE = "import runpy; runpy.run_module(sys.argv.pop(), run_name='__main__', alter_sys=True)"
#: How faulthandler begins its account of a crash.
_FATAL = ("Fatal Python", "Windows fatal exception")


class _Worker:
    def __init__(self, plan: Plan) -> None:
        self._process: Any = processes.start(
            _RUN_MODULE,
            plan.worker,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
        self._replies: queue.Queue[dict[str, Any]] = queue.Queue()
        self._log: deque[str] = deque(maxlen=200)
        self._logger = threading.Thread(target=self._read_log, daemon=True)
        self._logger.start()
        threading.Thread(target=self._read_replies, daemon=True).start()
        self._send(asdict(plan))

    def _read_log(self) -> None:
        with self._process.stderr as lines:
            for line in lines:
                self._log.append(line.strip())

    def _read_replies(self) -> None:
        with self._process.stdout as lines:
            for line in lines:
                # Whatever a library printed before the worker took the stream over is not a reply.
                if line.startswith('{"'):
                    self._replies.put(json.loads(line))
        self._replies.put({"ended": "crashed"})

    def _send(self, message: Any) -> None:
        with ignoring(OSError):  # A dead worker shows in its replies.
            print(json.dumps(message), file=self._process.stdin, flush=True)

    def _receive(self, seconds: float) -> dict[str, Any]:
        try:
            return self._replies.get(timeout=seconds)
        except queue.Empty:
            return {"ended": "hung"}

    def wait_until_ready(self) -> dict[str, Any]:
        reply = self._receive(_START_SECONDS)
        if "refused" in reply:
            raise InputError(reply["refused"])
        if "ended" in reply:
            raise DeviceError(f"a worker {reply['ended']} as it started: {self._last_words()}")
        return reply

    def check(self, entry: str, dtype: str, seconds: float) -> Outcome:
        self._log.clear()
        self._send([entry, dtype])
        case = "making samples"
        while "running" in (reply := self._receive(seconds)):
            case = reply["running"]
        if "outcome" in reply:
            return Outcome.from_dict(reply["outcome"])
        return Outcome(entry, dtype, reply["ended"], detail=f"{case}: {self._last_words()}")

    def _last_words(self) -> str:
        self.close()
        self._logger.join(5)
        lines = [line for line in self._log if line and not line.startswith("Extension modules")]
        # The last one, since Windows also prints exceptions that native code goes on to handle.
        fatal = [i for i, line in enumerate(lines) if line.startswith(_FATAL)]
        lines = lines[max(fatal[-1] - 3, 0) : fatal[-1] + 5] if fatal else lines[-4:]
        return " | ".join([f"exit status {self._process.returncode}", *lines])[:1000]

    def close(self) -> None:
        processes.end(self._process)
        with ignoring(OSError):
            self._process.stdin.close()


def _result(job: Future[Any]) -> Any:
    while not job.done():
        wait([job], processes.POLL_SECONDS)
    return job.result()


def run(
    plan: Plan,
    jobs: int = 1,
    timeout: float = 120.0,
    only: Iterable[tuple[str, str]] | None = None,
    progress: Callable[[Outcome, int], None] = lambda outcome, total: None,
) -> Results:
    """Runs a plan, or `only` these (entry, dtype) pairs of it, in `jobs` worker processes.

    A case that takes over `timeout` seconds counts as hung. `progress` is called from threads.
    """
    workers: list[_Worker] = []
    pending: deque[tuple[str, str]] = deque()
    results = Results(plan)

    def start() -> _Worker:
        workers.append(worker := _Worker(plan))
        return worker

    def drain(worker: _Worker | None) -> None:
        while True:
            try:
                entry, dtype = pending.popleft()
            except IndexError:
                return
            if worker is None:
                worker = start()
                worker.wait_until_ready()
            outcome = worker.check(entry, dtype, timeout)
            if outcome.bad:
                outcome.reason = reasons.explain(outcome, plan)
            if outcome.status in ("crashed", "hung"):
                worker = None
            results.outcomes.append(outcome)
            progress(outcome, total)

    with ThreadPoolExecutor(jobs) as threads, contextlib.ExitStack() as signals:
        processes.raise_on_signals(signals)
        try:
            ready = _result(threads.submit(start().wait_until_ready))
            results.torch_version = ready["torch"]
            pending.extend(ready["ready"] if only is None else only)
            total = len(pending)
            for job in [threads.submit(drain, w) for w in (workers[0], *[None] * (jobs - 1))]:
                _result(job)
        finally:
            pending.clear()
            for worker in workers:
                worker.close()
    results.outcomes.sort(key=lambda outcome: outcome.key)
    return results
