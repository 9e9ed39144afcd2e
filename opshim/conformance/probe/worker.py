"""The process in which a backend is probed."""

import json
import logging
from contextlib import ExitStack
from dataclasses import replace

import opshim
from opshim._torch.dispatcher import Kernels
from opshim.backends.live import backend_of
from opshim.backends.rules import Fault
from opshim.conformance import worker
from opshim.conformance.cases import Case
from opshim.conformance.loop import EntryLoop, Problems
from opshim.conformance.probe import inspector
from opshim.conformance.results import Outcome, ProbePlan
from opshim.devices.discovery import open_accelerator

_log = logging.getLogger(__name__)


class Prober(EntryLoop):
    """Runs the cases only to reach kernels. The inspector in front of each one judges it."""

    def __init__(self, plan: ProbePlan, stack: ExitStack, announce: worker.Announce) -> None:
        super().__init__(plan)
        self.device = open_accelerator(plan.device, plan.emulate, plan.imports)
        self.calls = inspector.Log(lambda call: announce(json.dumps(call)))
        backend, self._kernels = backend_of(self.device), Kernels()
        # No rule may hide a kernel. Dtypes that the device cannot hold must still be kept off it.
        backend.profile = backend.profile and replace(backend.profile, faults=())
        # The patch only fills what is missing, so that the backend's fallback takes no part.
        stack.enter_context(opshim.patch(report=False, trace=False, routes=("cpu",)))
        # In front of the patch, which keeps the writes that a backend's kernels rely on losing.
        inspector.install(self._kernels, backend, self.calls, [*map(Fault.from_dict, plan.fatal)])

    def run(self, case: Case) -> Problems:
        self.calls.given_nan = any(x.isnan().any() for x in case.sample.tensors)
        try:
            case.run(self.device)
        except Exception as error:
            # Whatever a kernel has to answer for is among the calls. The rest is invalid input.
            _log.debug("%s, %s raises %r", case.name, case, error)
        return []

    def retries_after_abort(self) -> bool:
        """The case runs again, with the kernel to blame left to the CPU."""
        return self.calls.blame_open_call()

    def complete(self, outcome: Outcome) -> None:
        # A case that aborted with no kernel to blame does not leave the entry unfinished.
        outcome.status, outcome.faults = "passed", self.calls.take()


if __name__ == "__main__":
    worker.serve(ProbePlan, Prober)
