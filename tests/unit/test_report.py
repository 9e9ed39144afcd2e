"""The report as data: shares, merging, and the saved file."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opshim._base.errors import InputError
from opshim.report import Comparison, Report, Row, load_reports, percent

SAMPLE = Path(__file__).with_name("samples") / "report-format-1.json"
OCL = {"name": "ocl", "emulated": True}
seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def saved():
    return json.loads(SAMPLE.read_text(encoding="utf-8"))


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_a_format_1_report_opens_whole():
    """The sample stands for the files that users have. Never edit it to make this pass."""
    report = Report.load(SAMPLE)
    assert holds(report.to_dict(), saved())
    assert (report.native_share, report.on_device_share) == (0.4, 0.8)


def test_the_fixed_keys_are_enough():
    row = {"op": "aten::amax.out", "status": "missing", "route": "cpu", "calls": 3}
    report = Report.from_dict({"format": 1, "backend": OCL, "ops": [row]})
    for format in ("table", "markdown", "json", "html"):
        assert "aten::amax.out" in report.render(format)


def test_unknown_keys_survive_loading_and_merging():
    data = saved() | {"host": {"rack": 4}}
    data["ops"][0]["flops"] = 12
    report = Report.from_dict(data)
    assert holds(report.to_dict(), data)
    merged = Report.merge(report, report).to_dict()
    assert (merged["host"], merged["ops"][0]["flops"]) == ({"rack": 4}, 12)


def test_merging_sums_rows_and_leaves_its_inputs_alone():
    first = Report(OCL, [Row("aten::a", "missing", "cpu", 2, ["backward"], ["aten::x"], 1.0, 10)])
    second = Report(
        OCL,
        [
            Row("aten::a", "missing", "cpu", 3, ["forward"], ["aten::y"], 0.5, 5),
            Row("aten::a", "missing", "decomposition", 7),
        ],
        error="boom",
    )
    before = first.to_dict()
    merged = Report.merge(first, second)
    assert merged.ops == [
        Row(
            "aten::a", "missing", "cpu", 5, ["forward", "backward"], ["aten::x", "aten::y"], 1.5, 15
        ),
        Row("aten::a", "missing", "decomposition", 7),
    ]
    assert merged.error == "boom"
    assert first.to_dict() == before


def test_different_backends_are_not_merged():
    with pytest.raises(InputError, match=r"different backends: ocl \(emulated\), ocl"):
        Report.merge(Report(OCL), Report(OCL | {"emulated": False}))


def test_an_op_is_native_only_if_every_call_was():
    rows = [Row("aten::a", "native", "native", 9), Row("aten::a", "failed", "cpu", 1)]
    rows += [Row("aten::b", "native", "native", 1), Row("aten::c", "missing", "decomposition", 1)]
    report = Report(OCL, rows)
    assert (report.native_ops, report.on_device_ops) == ({"aten::b"}, {"aten::b", "aten::c"})


def test_opencl_kernels_are_native_only_on_the_opencl_device():
    rows = [Row("aten::mm", "native", "opencl", 1)]
    assert Report({"name": "opencl", "emulated": False}, rows).native_share == 1
    assert Report(OCL, rows).native_share == 0


def test_an_empty_or_untraced_run_has_no_share():
    assert Report(OCL).native_share is None
    assert Report(OCL, [Row("aten::a", "missing", "cpu", 1)], traced=False).native_share is None


def test_rounding_shows_no_false_0_or_100():
    shares = (0, 1e-9, 0.5, 1 - 1e-9, 1)
    assert list(map(percent, shares)) == ["0%", "0.1%", "50.0%", "99.9%", "100%"]


def test_a_comparison_is_read_back(tmp_path):
    reports = [Report.load(SAMPLE), Report({"name": "mps", "emulated": True})]
    Comparison(reports).save(tmp_path / "all.json")
    assert load_reports(tmp_path / "all.json") == reports


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data.update(format=2), "format 2, newer .* upgrade opshim"),
        (lambda data: data.update(format=True), "not an opshim report"),
        (lambda data: data.pop("format"), "not an opshim report"),
        (lambda data: data.pop("backend"), "backend is missing"),
        (lambda data: data.update(ops={}), "ops is {}, not a list"),
        (lambda data: data["ops"][1].update(calls="3"), r"ops\[1\].calls is \"3\""),
        (lambda data: data["ops"][1].update(calls=-1), r"ops\[1\].calls is -1"),
        (lambda data: data["ops"][1].update(seconds=float("nan")), r"ops\[1\].seconds is NaN"),
        (lambda data: data["ops"][1].update(route="tpu"), r"ops\[1\].route"),
        (lambda data: data["ops"].append(data["ops"][0]), "repeats the row"),
        (lambda data: data.update(kernels=data.pop("ops")), "is a profile, not a report"),
    ],
)
def test_damage_is_named(change, cause):
    data = saved()
    change(data)
    with pytest.raises(InputError, match=cause):
        Report.from_dict(data)


JUNK = st.sampled_from(
    [None, True, -1, 0, 1e308, 10**30, "", " ", "x", [], [None], [[]], {}, {"a": {}}]
)


@seeded
@given(st.data())
def test_a_file_that_loads_also_renders_and_merges(draw):
    data = saved()
    for _ in range(draw.draw(st.integers(1, 2))):
        parts = [data, data["backend"], data["environment"]]
        parts += data["ops"] if isinstance(data["ops"], list) else []
        part = draw.draw(st.sampled_from([p for p in parts if isinstance(p, dict) and p]))
        part[draw.draw(st.sampled_from(sorted(part)))] = draw.draw(JUNK)
    try:
        report = Report.from_dict(data)
    except InputError as error:
        assert "\n" not in str(error)
        return
    for shown in (Report.merge(report, report), Comparison([report, report])):
        assert all(shown.render(format) for format in ("table", "markdown", "json", "html"))
