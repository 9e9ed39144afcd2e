"""A conformance run: each case on the CPU and on the device, and the routes that it took."""

import functools
from collections import Counter
from dataclasses import replace
from typing import Any

import torch

import opshim
from opshim._torch.modes import without_modes
from opshim.backends import live
from opshim.compare import closeness
from opshim.conformance import reasons
from opshim.conformance.cases import Case, unless_refused
from opshim.conformance.loop import EntryLoop, Problems
from opshim.conformance.results import Outcome, Plan


class Checker(EntryLoop):
    """`session` is the open patch, if the plan asks for one."""

    def __init__(self, plan: Plan, device: torch.device, session: Any = None) -> None:
        super().__init__(plan)
        self.device, self.session = device, session
        self._calls: Counter[tuple[str, str]] = Counter()
        self._faults: list[dict[str, Any]] = []
        if session is not None:
            # Only a thread that opens a patch is traced. The outer report includes this one's rows.
            self.on_new_thread = opshim.patch(report=False, **plan.patch_options)

    def reason_to_skip(self, entry: str, dtype: str) -> str | None:
        profile = live.backend_of(self.device).profile if self.device.type != "cpu" else None
        if self.session is not None and profile is not None and dtype in profile.lowered_dtypes:
            return "the device runs this dtype in float32"
        return super().reason_to_skip(entry, dtype)

    def run(self, case: Case) -> Problems:
        expected = _on_cpu(case)
        if (expected is None) != (case.form == "errors"):
            return None
        drew = not torch.equal(torch.get_rng_state(), _unused_generator())
        try:
            actual = case.run(self.device)
        except Exception as error:
            message = f"{type(error).__name__}: {' '.join(str(error).split())}"
            return [] if expected is None else [("raised", message)]
        if expected is None:
            return [("wrong", "returns a result where the CPU raises")]
        # An emulated device draws from the CPU's generator, so its random values must match too.
        same_draws = self.plan.emulate is not None or not drew
        values = case.name not in reasons.UNINITIALISED and same_draws
        precise = functools.cache(lambda: _on_cpu(case, double=True))
        found = closeness.difference(actual, expected, precise, values)
        if found and case.form == "out" and (defined := _on_cpu(replace(case, by_copy=True))):
            found = closeness.difference(actual, defined, precise, values) and found
        return [("wrong", found)] if found else []

    def complete(self, outcome: Outcome) -> None:
        if self.session is None:
            return
        report = self.session.report
        calls: Counter[tuple[str, str]] = Counter()
        for row in report.ops:
            if row.route != "native":
                calls[row.route, row.op] += row.calls
        for route, op in sorted(calls - self._calls):
            outcome.routes.setdefault(route, []).append(op)
        outcome.faults = [fault for fault in report.faults if fault not in self._faults]
        self._calls, self._faults = calls, list(report.faults)


def _on_cpu(case: Case, double: bool = False) -> closeness.Labelled | None:
    """The reference, or None if the CPU refuses this form of this sample."""
    # Under a mode torch takes other branches, whose faults would cancel out on both sides.
    with without_modes():
        return unless_refused(case.run, torch.device("cpu"), double)


@functools.cache
def _unused_generator() -> torch.Tensor:
    return torch.Generator().manual_seed(0).get_state()
