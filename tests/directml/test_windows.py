"""What Windows does in its own way: signals, crashes and adapters."""

import ctypes
from dataclasses import dataclass

import torch_directml

import opshim
from opshim._base import processes
from opshim.backends import directml
from opshim.conformance import pool
from opshim.conformance.checker import Checker
from opshim.conformance.results import Plan
from tests.shared.interruptions import check_interrupt, check_kill


def test_ctrl_break_restores_the_files_and_gives_the_report(tmp_path):
    check_interrupt(tmp_path, "SIGBREAK")


def test_a_terminated_audit_ends_its_script_and_restores_the_files(tmp_path):
    check_kill(tmp_path)


def test_an_imported_backend_needs_no_second_process(device, monkeypatch):
    directml.adapter_problem.cache_clear()
    monkeypatch.delattr(processes, "Popen")
    assert opshim.device("directml") == device


def test_the_report_names_the_default_adapter(monkeypatch):
    monkeypatch.setattr(torch_directml, "default_device", lambda: 1)
    monkeypatch.setattr(torch_directml, "device_name", ["Integrated\0", "Discrete\0"].__getitem__)
    with opshim.patch(report=False) as session:
        assert session.report.backend["device"] == "Discrete"


CRASHING_WORKER = """
import faulthandler
def deep(levels):
    deep(levels - 1) if levels else faulthandler._read_null()
faulthandler.enable()
input()
print('{"ready": [["add", "float32"]], "torch": ""}', flush=True)
input()
deep(10)
"""


@dataclass
class CrashingPlan(Plan):
    worker = "crashing_worker"


def test_the_pool_quotes_the_cause_of_a_crash(tmp_path, monkeypatch):
    (tmp_path / "crashing_worker.py").write_text(CRASHING_WORKER, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (outcome,) = pool.run(CrashingPlan(device="directml")).outcomes
    assert outcome.status == "crashed"
    assert "Windows fatal exception: access violation" in outcome.detail


def test_a_conformance_run_outlives_a_kernel_that_aborts(device):
    class Aborting(Checker):
        def run(self, case):
            if case.layout == "strided":
                op = "aten::fatal"  # noqa: F841
                ctypes.CDLL("ucrtbase").abort()
            return super().run(case)

    layouts = ["given", "strided"]
    plan = Plan(device="directml", forms=["value"], layouts=layouts, samples=2, largest=1000)
    with opshim.patch(report=False) as session:
        outcome = Aborting(plan, device, session).check("amin", "float32")
    assert outcome.cases == 4 and outcome.routes
    assert [(f.kind, f.message) for f in outcome.failures] == [
        ("crashed", "aten::fatal ends the process")
    ] * 2
