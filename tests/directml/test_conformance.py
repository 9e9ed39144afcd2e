"""A seeded slice of OpInfo, with gradients and the in-place and `out=` forms."""

from opshim.conformance import pool
from opshim.conformance.results import Plan


def test_a_slice_matches_the_cpu():
    # In a worker, because DirectML aborts the process on some calls.
    results = pool.run(Plan(device="directml", slice=30, samples=2, largest=1000))
    unexplained = [o for o in results.outcomes if o.bad and not o.reason]
    assert not unexplained, "\n".join(f"{o.key}: {o.detail or o.failures[0]}" for o in unexplained)
    assert results.counts("float32")[1] >= 26
