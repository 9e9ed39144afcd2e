"""The OpenCL device against the CPU, on all of torch's OpInfo entries."""

import os

import pytest

from opshim.conformance import pool
from opshim.conformance.results import Plan


@pytest.mark.slow
def test_the_share_that_passes_and_stays_on_the_device():
    results = pool.run(Plan(device="opencl", samples=6), jobs=os.cpu_count() or 1, timeout=600)
    ran, passed, stayed = results.counts("float32")
    assert ran > 600
    assert passed >= 0.98 * ran, [outcome.entry for outcome in results.outcomes if outcome.bad]
    assert stayed >= 0.75 * ran
