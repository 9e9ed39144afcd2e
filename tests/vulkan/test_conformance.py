"""A seeded slice of OpInfo on a real backend."""

import opshim
from opshim.conformance import samples
from opshim.conformance.checker import Checker
from opshim.conformance.results import Plan, Results
from tests.support import require


def test_nothing_that_passes_unpatched_fails_patched(device):
    require("expecttest")
    plan = Plan(device="vulkan", slice=30, samples=2, largest=1000)

    def results(session):
        checker = Checker(plan, device, session)
        return Results(plan, [checker.check(*each) for each in samples.select(plan)])

    unpatched = results(None)
    for trace in (True, False):
        with opshim.patch(report=False, trace=trace) as session:
            patched = results(session)
        assert [(o.entry, o.failures[0]) for o in patched.regressions(unpatched)] == []
        assert patched.counts("float32")[1] >= unpatched.counts("float32")[1] > 0
