"""Runs a probe's workers, and turns what they saw into a profile's rules. Imports no torch."""

import json
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from opshim.backends.profile import Profile
from opshim.conformance import pool
from opshim.conformance.probe.induction import ENDS_THE_PROCESS, Trial, induce
from opshim.conformance.results import Outcome, ProbePlan

_STATUSES = ("native", "failed", "wrong")
# Each round leaves one more kind of fatal call to the CPU, and costs a new process.
_MOST_ROUNDS = 8


class Findings:
    """`progress` is called from threads, with an entry's name and the entries done and to do."""

    def __init__(self, plan: ProbePlan, progress: Callable[[str, int, int], None]) -> None:
        self.plan, self._progress = plan, progress
        #: The entries that ended a worker, without a kernel to blame, or in every round.
        self.unfinished: dict[tuple[str, str], str] = {}
        self._trials: dict[Trial, None] = {}
        self._fatal: list[Trial] = []
        self._calls: Counter[tuple[str, str]] = Counter()
        self._again: list[tuple[str, str]] = []
        self._done = self._total = 0
        self._lock = threading.Lock()

    def gather(self, jobs: int, timeout: float) -> None:
        only = None
        for _ in range(_MOST_ROUNDS):
            pool.run(self.plan, jobs, timeout, only, self._note)
            only, self._again = self._again, []
            if not only:
                return

    def _note(self, outcome: Outcome, total: int) -> None:
        with self._lock:
            self.unfinished.pop(outcome.key, None)
            for data in outcome.faults:
                self._add(Trial.from_dict(data), data["calls"])
            if outcome.bad:
                self.unfinished[outcome.key] = outcome.status
                self._blame(outcome)
            self._done += outcome.key not in self._again
            self._total = max(self._total, total)
            self._progress(outcome.entry, self._done, self._total)

    def _add(self, trial: Trial, calls: int) -> None:
        self._trials[trial] = None
        # A kernel that falls back to the CPU still agrees with it.
        self._calls[trial.op, "native" if trial.status == "missing" else trial.status] += calls

    def _blame(self, outcome: Outcome) -> None:
        if not outcome.detail.startswith("{"):
            return
        call, _ = json.JSONDecoder().raw_decode(outcome.detail)
        reason = "it does not return" if outcome.status == "hung" else ENDS_THE_PROCESS
        fatal = replace(Trial.from_dict(call), status="failed", reason=reason, aborts=True)
        self._add(fatal, 1)
        self._fatal.append(fatal)
        if call["right"] is not None:
            self._add(Trial.from_dict(call | {"traits": call["right"]}), 0)
        # The pool sends the plan anew to each worker that it starts.
        ending = [*self._fatal, *(trial for trial in self._trials if trial.status == "native")]
        self.plan.fatal = [fault.to_dict() for fault in induce(ending)]
        self._again.append(outcome.key)

    def written_into(self, profile: Profile) -> Profile:
        """`profile` with these faults, in place of its own for the kernels that were reached."""
        with self._lock:
            reached = {op for op, _ in self._calls}
            counts = {op: tuple(self._calls[op, status] for status in _STATUSES) for op in reached}
            kept = [f for f in profile.faults if f.op.removesuffix(".default") not in reached]
            return replace(profile, faults=(*induce(self._trials), *kept), probe=counts)
