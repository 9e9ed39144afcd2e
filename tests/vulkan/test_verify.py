import pytest

import opshim
from benchmarks import workloads
from tests.support import rows
from tests.verifying import assert_trains_without_alarm, each_open_case


@pytest.mark.parametrize("name", workloads.NAMES)
def test_the_workloads_raise_no_alarm(device, name):
    assert_trains_without_alarm(name, device)


def test_open_results_raise_no_alarm(device):
    with opshim.patch(report=False, verify=True) as session:
        each_open_case(device)
    assert not rows(session.report, status="wrong")
