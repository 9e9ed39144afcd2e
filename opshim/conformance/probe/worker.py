"""The process in which a backend is probed. It speaks the protocol of `conformance.pool`."""

from __future__ import annotations

import contextlib
import json
import warnings
from collections import deque
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TextIO

import torch

import opshim
from opshim._base.errors import OpshimError
from opshim._torch.dispatcher import Kernels
from opshim.backends.live import backend_of
from opshim.backends.rules import Fault
from opshim.backends.snapshot import open_device
from opshim.conformance import cases, reasons, samples, worker
from opshim.conformance.probe import inspector
from opshim.conformance.probe.aborts import aborts
from opshim.conformance.probe.plan import ProbePlan
from opshim.conformance.results import Outcome


def serve(requests: TextIO, replies: TextIO) -> None:
    def reply(**message: Any) -> None:
        print(json.dumps(message), file=replies, flush=True)

    plan = ProbePlan(**json.loads(requests.readline()))
    log = inspector.Log(lambda call: reply(running=json.dumps(call)))
    try:
        chosen = samples.select(plan)
        device = open_device(plan.device, plan.emulate, plan.imports)
    except OpshimError as error:
        reply(refused=str(error))
        return

    def run(pending: deque[cases.Case]) -> None:
        while pending:
            reply(running="null")  # The timeout is for one call, not for the entry.
            # Whatever a kernel has to answer for is in the log. The rest is invalid input.
            with contextlib.suppress(Exception):
                pending[0].run(device)
            pending.popleft()

    backend, kernels = backend_of(device), Kernels()
    # No rule may hide a kernel. The dtypes that the device cannot hold must still be kept off it.
    backend.profile = backend.profile and replace(backend.profile, faults=())
    # The patch only fills what is missing, so that the backend's fallback takes no part.
    with opshim.patch(report=False, trace=False, routes=("cpu",)):
        # In front of the patch, which keeps the writes that a backend's kernels rely on losing.
        inspector.install(kernels, backend, log, list(map(Fault.from_dict, plan.fatal)))
        warnings.simplefilter("ignore")
        reply(ready=chosen, torch=torch.__version__)
        for line in requests:
            entry, dtype = json.loads(line)
            if entry not in reasons.NOT_DENSE:
                pending = deque(cases.cases_of(entry, samples.dtype_named(dtype), plan))
                while aborts(partial(run, pending)):
                    # The case runs again, with the kernel to blame left to the CPU.
                    if not log.blame_open_call():
                        pending.popleft()
            reply(outcome=asdict(Outcome(entry, dtype, "passed", faults=log.take())))


if __name__ == "__main__":
    worker.main(serve)
