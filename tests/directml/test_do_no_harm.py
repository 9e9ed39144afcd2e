from opshim.conformance.results import Plan
from tests.shared.do_no_harm import check_no_harm


def test_nothing_that_passes_unpatched_fails_patched():
    check_no_harm(
        Plan(device="directml", layouts=["given"], slice=20, samples=2, largest=1000, seed=1)
    )
