"""`opshim opinfo` and `python -m opshim.conformance`, with a fake worker that needs no torch."""

import json

import pytest

from opshim import cli
from opshim.conformance import reasons
from opshim.conformance.__main__ import main
from opshim.conformance.results import Plan, Results

WORKER = """
import json, os, sys, time

plan = json.loads(input())
print("a driver's greeting", flush=True)
print(json.dumps({"ready": [[p, "float32"] for p in plan["patterns"]], "torch": "0"}), flush=True)
for line in sys.stdin:
    entry, dtype = json.loads(line)
    print(json.dumps({"running": "sample 7"}), flush=True)
    trouble = "" if os.environ.get("MENDED") else entry
    if trouble == "crashes":
        os._exit(9)
    if trouble == "hangs":
        time.sleep(60)
    case = {"form": "value", "layout": "given", "sample": 0, "kind": "wrong", "inputs": ""}
    failures = [{**case, "message": "1, not 2"}] * (trouble == "differs")
    status = "failed" if failures else "passed"
    outcome = {"entry": entry, "dtype": dtype, "status": status, "failures": failures}
    print(json.dumps({"outcome": outcome}), flush=True)
"""


@pytest.fixture(autouse=True)
def _stand_in(tmp_path, monkeypatch):
    (tmp_path / "stand_in.py").write_text(WORKER, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(Plan, "worker", "stand_in")


def run(*arguments):
    return cli.main(["opinfo", "--emulate", "bare", *arguments])


def test_a_run_outlives_workers_that_crash_or_hang(capsys):
    assert run("crashes", "fine", "hangs", "works", "--timeout", "2", "-o", "r.json") == 1
    outcomes = Results.load("r.json").outcomes
    assert [o.status for o in outcomes] == ["crashed", "passed", "hung", "passed"]
    assert "sample 7" in outcomes[0].detail and "exit status 9" in outcomes[0].detail
    assert "4 entries, 2 (50.0%) pass" in capsys.readouterr().out


def test_a_rerun_replaces_the_failures(monkeypatch):
    assert run("differs", "fine", "-o", "r.json") == 1
    monkeypatch.setenv("MENDED", "1")
    assert main(["--rerun", "r.json"]) == 0
    assert Results.load("r.json").counts("float32") == (2, 2, 2)


def test_only_a_new_failure_counts_against_a_baseline(monkeypatch):
    run("differs", "-o", "bad.json")
    assert run("differs", "--baseline", "bad.json") == 0
    with monkeypatch.context() as mended:
        mended.setenv("MENDED", "1")
        run("differs", "-o", "good.json")
    assert run("differs", "--baseline", "good.json") == 1


@pytest.mark.parametrize(("message", "status"), [("1, not 2", 0), ("something else", 1)])
def test_a_named_reason_covers_only_its_own_message(monkeypatch, message, status):
    monkeypatch.setattr(reasons, "KNOWN", (reasons.Known("differs", "why", message),))
    assert run("differs") == status


@pytest.mark.parametrize(
    "change",
    [
        lambda data: [],
        lambda data: {**data, "format": 2},
        lambda data: {**data, "outcomes": [{"entry": 1}]},
        lambda data: {**data, "plan": {**data["plan"], "dtypes": None}},
        lambda data: {**data, "outcomes": [{**data["outcomes"][0], "entry": ["x"]}]},
    ],
)
def test_a_damaged_file_is_refused_and_left_alone(tmp_path, capsys, change):
    run("fine", "-o", "r.json")
    path = tmp_path / "r.json"
    text = json.dumps(change(json.loads(path.read_text(encoding="utf-8"))))
    path.write_text(text, encoding="utf-8")
    assert main(["--rerun", "r.json"]) == 2
    assert "r.json" in capsys.readouterr().err
    assert path.read_text(encoding="utf-8") == text
