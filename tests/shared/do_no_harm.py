"""The property that a call which is right unpatched is right patched, on OpInfo's samples."""

from dataclasses import replace

from opshim.conformance import pool


def check_no_harm(plan, jobs=1):
    # In workers, because a backend may abort the process on some calls.
    unpatched = pool.run(replace(plan, patched=False), jobs)
    assert unpatched.counts("float32")[1] > 0
    for trace in (True, False):
        patched = pool.run(replace(plan, patch_options={"trace": trace}), jobs)
        harmed = patched.regressions(unpatched)
        assert [(o.key, o.detail or o.failures[0]) for o in harmed] == [], f"trace={trace}"
