"""The process that holds the device: one JSON request a line in, one JSON reply a line out."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TextIO

import torch

import opshim
from opshim._base.errors import OpshimError
from opshim._torch.opinfo import database
from opshim.backends import live
from opshim.conformance import cases, samples, shadow
from opshim.conformance.results import Outcome, Plan


class Checker:
    """Checks entries under one patch, and works out which routes each of them took."""

    def __init__(self, plan: Plan, device: torch.device, session: Any = None) -> None:
        self.plan, self.device, self.session = plan, device, session
        self._calls: Counter[tuple[str, str]] = Counter()
        self._faults: list[dict[str, Any]] = []

    def check(self, entry: str, dtype: str, **options: Any) -> Outcome:
        if self.plan.decompositions:
            return shadow.check_entry(entry, dtype, self.plan, **options)
        profile = live.backend_of(self.device).profile if self.device.type != "cpu" else None
        if self.session is not None and profile is not None and dtype in profile.lowered_dtypes:
            return Outcome(entry, dtype, "skipped", reason="the device runs this dtype in float32")
        same_draws = self.plan.emulate is not None
        outcome = cases.check_entry(entry, dtype, self.device, self.plan, same_draws, **options)
        if self.session is not None:
            report = self.session.report
            calls: Counter[tuple[str, str]] = Counter()
            for row in report.ops:
                if row.route != "native":
                    calls[row.route, row.op] += row.calls
            for route, op in sorted(calls - self._calls):
                outcome.routes.setdefault(route, []).append(op)
            outcome.faults = [fault for fault in report.faults if fault not in self._faults]
            self._calls, self._faults = calls, list(report.faults)
        return outcome


def serve(requests: TextIO, replies: TextIO) -> None:
    def reply(**message: Any) -> None:
        print(json.dumps(message), file=replies, flush=True)

    def announce(case: cases.Case) -> None:
        reply(running=f"{case.form}, {case.layout}, sample {case.sample.index}: {case.sample}")

    plan = Plan(**json.loads(requests.readline()))
    with contextlib.ExitStack() as stack:
        try:
            database()
            chosen = samples.select(plan)
            device = opshim.emulate(plan.emulate) if plan.emulate else opshim.device(plan.device)
            patch = opshim.patch(report=False, **plan.patch_options) if plan.patched else None
            checker = Checker(plan, device, None if patch is None else stack.enter_context(patch))
        except (OpshimError, TypeError) as error:
            reply(refused=str(error))
            return
        reply(ready=chosen, torch=torch.__version__)
        for line in requests:
            reply(outcome=asdict(checker.check(*json.loads(line), announce=announce)))


def main(serve: Callable[[TextIO, TextIO], None]) -> None:
    faulthandler.enable()
    torch.set_num_threads(1)
    # Drivers and LAPACK print to the standard output, so the replies take a copy of it.
    channel = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    serve(sys.stdin, channel)


if __name__ == "__main__":
    main(serve)
