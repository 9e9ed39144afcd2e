"""The process that holds the device: one JSON request a line in, one JSON reply a line out."""

import faulthandler
import json
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import torch

import opshim
from opshim._base.errors import OpshimError
from opshim.conformance import samples
from opshim.conformance.checker import Checker
from opshim.conformance.loop import EntryLoop
from opshim.conformance.results import Plan
from opshim.conformance.shadow import DecompositionChecker

Announce = Callable[[str], None]


def serve(kind: type[Plan], start: Callable[[Any, ExitStack, Announce], EntryLoop]) -> None:
    """Reads a plan of this kind, and runs each entry that is asked for in the loop from `start`."""
    faulthandler.enable()
    torch.set_num_threads(1)
    # Drivers and LAPACK print to the standard output, so the replies take a copy of it.
    replies = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)

    def reply(**message: Any) -> None:
        print(json.dumps(message), file=replies, flush=True)

    def announce(work: str) -> None:
        reply(running=work)

    plan = kind(**json.loads(sys.stdin.readline()))
    with ExitStack() as stack:
        try:
            chosen = samples.select(plan)
            loop = start(plan, stack, announce)
        except (OpshimError, TypeError) as error:
            reply(refused=str(error))
            return
        reply(ready=chosen, torch=torch.__version__)
        for line in sys.stdin:
            entry, dtype = json.loads(line)
            reply(outcome=asdict(loop.check(entry, dtype, announce)))


def _start(plan: Plan, stack: ExitStack, announce: Announce) -> EntryLoop:
    if plan.decompositions:
        return DecompositionChecker(plan)
    device = opshim.emulate(plan.emulate) if plan.emulate else opshim.device(plan.device)
    patch = opshim.patch(report=False, **plan.patch_options) if plan.patched else None
    return Checker(plan, device, None if patch is None else stack.enter_context(patch))


if __name__ == "__main__":
    serve(Plan, _start)
