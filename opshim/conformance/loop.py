"""The loop over an OpInfo entry's cases. What is checked in each is left to a subclass."""

import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

from opshim._torch.modes import without_modes
from opshim.conformance import reasons
from opshim.conformance.aborts import aborts
from opshim.conformance.cases import Case, cases_of
from opshim.conformance.results import Failure, Outcome, Plan

#: The kind and the message of each failure of a case, or None for a case that does not count.
Problems = list[tuple[str, str]] | None


class EntryLoop:
    #: What a thread must enter to run cases as the calling thread would.
    on_new_thread: AbstractContextManager = nullcontext()

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def check(
        self, entry: str, dtype: str, announce: Callable[[str], None] = lambda case: None
    ) -> Outcome:
        """Runs one entry in this process. `announce` hears of each case before it runs."""
        if reason := self.reason_to_skip(entry, dtype):
            return Outcome(entry, dtype, "skipped", reason=reason)
        outcome, started = Outcome(entry, dtype, "passed"), time.perf_counter()

        def finish_case(problems: Problems) -> None:
            case = pending.popleft()
            outcome.cases += problems is not None
            where = case.form, case.layout, case.sample.index
            for kind, message in problems or ():
                outcome.failures.append(Failure(*where, kind, message[:300], str(case.sample)))

        def run_pending() -> None:
            while pending:
                announce(str(pending[0]))
                finish_case(self.run(pending[0]))

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with without_modes():
                pending = deque(self.cases(entry, dtype))
            while cause := aborts(run_pending, self.on_new_thread):
                if not self.retries_after_abort():
                    finish_case([("crashed", cause)])
        if outcome.failures:
            outcome.status = "failed"
        elif not outcome.cases:
            outcome.status, outcome.reason = "skipped", "the CPU runs none of its dense samples"
        self.complete(outcome)
        outcome.seconds = round(time.perf_counter() - started, 3)
        return outcome

    def reason_to_skip(self, entry: str, dtype: str) -> str | None:
        return reasons.NOT_DENSE.get(entry)

    def cases(self, entry: str, dtype: str) -> Iterable[Case]:
        return cases_of(entry, dtype, self.plan)

    def run(self, case: Case) -> Problems:
        raise NotImplementedError

    def retries_after_abort(self) -> bool:
        """Whether the case that has just aborted is to run again. If not, it fails."""
        return False

    def complete(self, outcome: Outcome) -> None:
        """Adds what was learned of the entry as a whole."""
