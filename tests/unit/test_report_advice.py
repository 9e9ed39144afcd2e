"""What a report concludes: its counts, the kernels to write, and the next step."""

import re

import pytest

from opshim.cli import main
from opshim.report import Comparison, Report, Row
from opshim.script.job import combined
from opshim.tools.doctor.diagnosis import Diagnosis

LIVE = {"name": "vulkan", "emulated": False}
EMULATED = {"name": "directml", "emulated": True}
FINE = Row("aten::mm", "native", "native", 5)
GAP = Row("aten::erfinv.out", "missing", "cpu", 2, bytes_copied=80)
LIE = Row("aten::_softmax.out", "wrong", "decomposition", 1)
STUCK = Row("aten::stuck", "missing", "none", 1)
AUDIT, MODEL = ["audit", "fit.py"], ["audit", "net.py:Net", "--input", "2x3"]


def words(report):
    return " ".join(report.to_text().split())


@pytest.mark.parametrize(
    ("backend", "rows", "facts", "command"),
    [
        (LIVE, [GAP], {"command": AUDIT}, "run --backend vulkan fit.py"),
        (LIVE, [GAP], {"command": [*AUDIT, "--backend", "x:1"]}, "run --backend x:1 fit.py"),
        (LIVE, [GAP], {"command": MODEL}, "run --backend vulkan train.py"),
        (LIVE, [GAP], {"command": ["run", "a.py"]}, "audit a.py --backend vulkan -o issue.md"),
        (LIVE, [FINE], {}, "audit train.py --backend vulkan --verify"),
        (LIVE, [STUCK], {"command": AUDIT, "error": "x"}, "audit fit.py -o issue.md"),
        (LIVE, [FINE], {"command": AUDIT, "error": "x"}, "run --backend cpu fit.py"),
        (LIVE, [FINE], {"command": MODEL, "error": "x"}, "audit net.py:Net --input 2x3"),
        (LIVE, [], {}, "doctor"),
        (EMULATED, [GAP], {"command": AUDIT}, "run --backend directml --verify=once fit.py"),
    ],
)
def test_it_ends_with_a_command(backend, rows, facts, command):
    report = Report.from_dict(Report(backend, rows, **facts).to_dict())
    assert report.to_text().endswith(f"\n    opshim {command}\n")
    assert report.to_markdown().endswith(f"\nopshim {command}\n```\n")
    assert f"<pre>opshim {command}</pre>\n</main>" in report.to_html()


def test_a_fault_is_to_be_filed_with_its_backend():
    report = Report(LIVE, [LIE], command=AUDIT, tracker="https://example.org/issues")
    assert "file it at https://example.org/issues: opshim audit fit.py -o issue.md" in words(report)


def test_a_comparison_ends_with_its_best_backend():
    reports = [Report(EMULATED | {"name": n}, [row]) for n, row in [("a", STUCK), ("b", LIE)]]
    assert "opshim run --backend b " in Comparison(reports).to_text().splitlines()[-1]


def test_a_scripts_arguments_are_quoted_and_never_published(tmp_path, capsys):
    report = Report(LIVE, [GAP], command=["audit", "my fit.py"], arguments=["--key", "hush; ls"])
    assert re.search(r"""(['"])my fit.py\1 --key \1hush; ls\1\n$""", report.to_text())
    for shown in (report, Comparison([report])):
        assert not any("hush" in shown.render(form) for form in ("json", "markdown", "html"))
    report.save(tmp_path / "run.json")
    assert main(["report", str(tmp_path / "run.json")]) == 0
    assert "my fit.py" in capsys.readouterr().out


def test_the_markdown_of_a_large_run_opens_with_a_few_kernels_and_stays_short():
    def row(n):
        return Row(f"aten::op{n}", "missing", "decomposition", n, reproduction="x = 1\n" * 80)

    rows = [*map(row, range(1, 150)), GAP, LIE, STUCK]
    rows += [Row(f"aten::own{n}", "native", "native", 1) for n in range(200)]
    text = Report(EMULATED, rows).to_markdown()
    opening = text.partition("#### Kernels most worth writing")[2].partition("####")[0]
    best = ["stuck", "_softmax", "erfinv", "op149", "op148"]
    assert re.findall(r"aten::(\w+)", opening) == best
    assert len(text) < 15_000 and text.count("\n| ") == 22
    assert all(f"`{each.op}`" in text for each in rows)


def test_a_crashed_run_shows_no_100_percent_and_names_its_op():
    report = Report(LIVE, [FINE], error="RuntimeError: no", stopped_in="aten::topk")
    assert (report.native_share, report.on_device_share) == (None, None)
    for shown in (report, Comparison([report]), Report.merge(report, report)):
        page = shown.to_html().partition("<main>")[2]
        for text in (shown.to_text(), shown.to_markdown(), page):
            assert "100%" not in text and "aten::topk" in text


def test_the_counts_agree():
    rows = [FINE, GAP, Row(GAP.op, "missing", "decomposition", 1), LIE]
    report = Report(LIVE, [*rows, Row(LIE.op, "native", "native", 7)])
    text = words(report)
    assert "3 gaps filled in 2 ops, 1 op through the CPU." in text
    assert "(1 of 3 ops)" in text and "(2 of 3 ops)" in text
    assert "served 5 calls of 1 op, and 7 calls of 1 op among the gaps." in text
    assert report.to_dict()["summary"]["gaps"] == 3
    assert "33.3% 66.7% 3 1" in words(Comparison([report]))


def test_an_earlier_reports_lists_are_paired_only_where_that_is_certain():
    def row(*lines):
        return Row("aten::a", "missing", "cpu", 2, modules=["Head"], lines=list(lines))

    assert "Head, a.py:1" in words(Report(LIVE, [row("a.py:1")]))
    assert "Head, a.py" not in words(Report(LIVE, [row("a.py:1", "a.py:2")]))
    merged = Report.merge(Report(LIVE, [row("a.py:1")]), Report(LIVE, [row("a.py:2")]))
    assert merged.ops[0].places == [["Head", "a.py:1"], ["Head", "a.py:2"]]


@pytest.mark.parametrize(
    ("build", "gpu", "repair"),
    [
        ("cu130", "AMD Radeon RX 6600", ""),
        ("cu130", None, ""),
        ("cu130", "NVIDIA GeForce RTX 3060", "NVIDIA"),
        ("rocm7.1", "AMD Radeon RX 6600", "AMD"),
    ],
)
def test_doctor_repairs_cuda_only_for_a_gpu_that_could_use_it(build, gpu, repair):
    cuda = {"name": "cuda", "package": "torch", "version": "2.13.0", "problem": "finds no device"}
    device = {"name": gpu, "kind": "GPU", "platform": "", "driver": "", "memory": 1, "float64": 0}
    facts = {
        "opshim": "0.1.0",
        "python": "3.12.1",
        "platform": "Linux",
        "torch": {"version": f"2.13.0+{build}", "embeds": True},
        "backends": [cuda],
        "opencl": {"pyopencl": "2025.1", "devices": [device] if gpu else []},
    }
    text = words(Diagnosis(facts))
    assert ("not working: cuda" in text) == (f"built for {repair}" in text) == bool(repair)
    assert ("opshim run --backend opencl" in text) == bool(gpu)


def test_the_next_step_names_a_script_that_only_launched_workers():
    backend = {"name": "directml", "emulated": True}
    launcher = Report(backend, command=["run", "mine.py"])
    worker = Report(backend, [Row("aten::mm", "native", "native", 1)], command=["run", "made.py"])
    assert combined([launcher, worker]).to_text().rstrip().endswith("--verify=once mine.py")
