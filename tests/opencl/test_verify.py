import pytest

from benchmarks import workloads
from tests import verifying


@pytest.mark.parametrize("name", workloads.NAMES)
def test_the_workloads_raise_no_alarm(device, name):
    verifying.assert_trains_without_alarm(name, device)


def test_open_results_raise_no_alarm(device):
    verifying.assert_open_results_raise_no_alarm(device)


def test_an_audit_checks_once(device, tmp_path, monkeypatch):
    verifying.assert_an_audit_checks_once(device, tmp_path, monkeypatch)
