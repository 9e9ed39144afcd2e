"""`opshim report`, `diff`, `ops` and `explain`, called in this process."""

import json
import shutil
from pathlib import Path

import pytest

from opshim.backends.profile import load_profile, shipped_profiles
from opshim.cli import main
from opshim.report import Report, Row

SAMPLES = Path(__file__).with_name("samples")
REPORT, PROFILE = SAMPLES / "report-format-1.json", SAMPLES / "profile-format-1.json"


@pytest.fixture
def opshim(capsys, monkeypatch, tmp_path):
    """Runs a command in an empty folder, and gives its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "1")  # so that explain's is undone

    def run(*words, status=0):
        assert main(list(map(str, words))) == status
        out, err = capsys.readouterr()
        if status == 2:
            assert (out, err.count("\n")) == ("", 1)
            return err
        return json.loads(out) if "json" in words else out

    return run


def edited(source, name, **changes):
    data = json.loads(source.read_text(encoding="utf-8")) | changes
    Path(name).write_text(json.dumps(data), encoding="utf-8")
    return name


def test_a_format_1_profile_opens_whole():
    """The sample stands for the files that users have. Never edit it to make this pass."""
    saved, loaded = json.loads(PROFILE.read_text(encoding="utf-8")), load_profile(PROFILE).to_dict()
    assert {key: loaded[key] for key in saved} == saved


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["repot"], "did you mean `opshim report`"),
        (["train.py"], "did you mean `opshim audit`"),
        (["report"], "required: FILE"),
        (["report", "absent.json"], "cannot read absent.json"),
        (["report", PROFILE], "is a profile, not a report"),
        (["report", REPORT, "--format", "pdf"], "invalid choice"),
        (["report", REPORT, "-o", "r.pdf"], "cannot tell a format"),
        (["report", REPORT, "-o", "."], "it is a folder"),
        (["diff", REPORT, PROFILE], "give two of one kind"),
        (["diff", "directml", "direct"], "the shipped profiles are"),
        (["ops", "--emulate", REPORT], "a report, not a profile"),
        (["ops", "--emulate", "ocl", "--backend", "ocl"], "not allowed with"),
        (["ops", "--backend", "tpu"], "unknown backend"),
        (["explain", "absent.log"], "cannot read absent.log"),
        (["explain", REPORT], "not a log"),
        (["explain", "."], "it is a folder"),
        (["doctor", "--timeout", "nan"], "--timeout must be"),
    ],
)
def test_wrong_usage_gets_one_line(opshim, words, message):
    assert message in opshim(*words, status=2)


COMMANDS = [
    (REPORT, ["report", "file"]),
    (REPORT, ["diff", REPORT, "file"]),
    (PROFILE, ["diff", "ocl", "file"]),
    (PROFILE, ["ops", "softmax", "--emulate", "file"]),
]


@pytest.mark.parametrize(("sample", "words"), COMMANDS)
def test_damaged_foreign_and_newer_files_get_one_line(opshim, sample, words):
    text = sample.read_text(encoding="utf-8")
    for content, cause in [
        (text[: len(text) // 2], "cut short"),
        ("", "is empty"),
        ('{"name": "left-pad"}', "not an opshim"),
        ("[1, 2]", "not an opshim"),
        (text.replace('"format": 1', '"format": 2'), "upgrade opshim"),
    ]:
        Path("file").write_text(content, encoding="utf-8")
        message = opshim(*words, status=2)
        assert message.startswith("opshim: file")
        assert cause in message


@pytest.mark.parametrize(("sample", "words"), COMMANDS)
def test_files_as_windows_saves_them_read_the_same(opshim, sample, words):
    shutil.copy(sample, "file")
    expected = opshim(*words)
    for encoding in ("utf-8-sig", "utf-16"):
        Path("file").write_text(sample.read_text(encoding="utf-8"), encoding, newline="\r\n")
        assert opshim(*words) == expected


def test_report_merges_the_ranks_that_a_wildcard_names(opshim):
    for name in ("r.rank0.json", "r.rank1.json"):
        shutil.copy(REPORT, name)
    merged = opshim("report", "r.rank*.json", "r.rank0.json", "--format", "json")
    assert [row["calls"] for row in merged["ops"]] == [2400, 180, 6, 300, 40]


def test_report_never_overwrites_an_input(opshim):
    shutil.copy(REPORT, "a.json")
    assert "is also an input" in opshim("report", "*.json", REPORT, "-o", "./a.json", status=2)
    assert Path("a.json").read_bytes() == REPORT.read_bytes()


def test_report_puts_different_backends_side_by_side(opshim):
    other = edited(REPORT, "mps.json", backend={"name": "mps", "emulated": False})
    lines = [line.split() for line in opshim("report", REPORT, other).splitlines()]
    assert ["op", "ocl", "mps"] in lines
    assert ["aten::amax.out", "cpu", "cpu"] in lines


def test_report_lists_native_ops_on_request(opshim):
    assert "aten::relu" not in opshim("report", REPORT)
    assert "aten::relu" in opshim("report", REPORT, "--native")


def test_diff_of_two_releases(opshim):
    data = opshim("diff", "directml-0.2.0", "directml", "--format", "json")
    assert "aten::amax.out" in data["gained"]
    assert data["lost"] == ["aten::eye.m_out", "aten::eye.out"]
    assert "No differences" in opshim("diff", "ocl", "ocl")


def test_diff_sees_fixed_faults_and_new_dtypes(opshim):
    new = edited(PROFILE, "new.json", version="0.2.0", unsupported_dtypes=["complex64"])
    data = opshim("diff", PROFILE, new, "--format", "json")
    assert [fault["op"] for fault in data["faults_removed"]] == ["aten::add.out"]
    assert "Unsupported dtypes  no longer float64" in opshim("diff", PROFILE, new)


def test_diff_of_two_reports(opshim):
    report = Report.load(REPORT)
    report.environment["torch"] = "2.14.0"
    report.ops[1] = Row("aten::isneginf.out", "missing", "cpu", 1)
    report.ops[2] = Row("aten::amax.out", "native", "native", 3)
    report.save("new.json")
    data = opshim("diff", REPORT, "new.json", "--format", "json")
    assert {key: [row["op"] for row in data[key]] for key in ("added", "removed", "changed")} == {
        "added": ["aten::isneginf.out"],
        "removed": ["aten::relu"],
        "changed": ["aten::amax.out"],
    }
    assert (data["gaps_opened"], data["gaps_closed"]) == (
        ["aten::isneginf.out"],
        ["aten::amax.out"],
    )
    lines = [line.split() for line in opshim("diff", REPORT, "new.json").splitlines()]
    assert ["torch", "2.13.0", "2.14.0"] in lines
    assert ["aten::amax.out", "missing:", "cpu", "native"] in lines


def table(opshim, *words):
    rows = opshim("ops", *words, "--format", "json")["ops"]
    return {row["op"]: (row["family"], row["status"], row["route"]) for row in rows}


def test_ops_lists_a_whole_backend(opshim):
    ops = table(opshim, "--emulate", "directml")
    assert ops["aten::embedding"][1:] == ("native", "native")
    assert ops["aten::gelu.out"][:2] == ("activation", "wrong")
    assert ops["aten::index.Tensor_out"][1] == "missing"  # Its kernel falls back to the CPU.
    assert ops["aten::lerp.Scalar_out"] == ("pointwise", "missing", "decomposition")
    assert ops["aten::_thnn_fused_lstm_cell"] == ("recurrent", "missing", "decomposition")
    assert ops["aten::_linalg_svd.U"] == ("linalg", "missing", "cpu")
    assert ops["aten::convolution_overrideable"][:2] == ("convolution", "wrong")
    assert "aten::cudnn_convolution" not in ops
    assert max(map(len, opshim("ops", "--emulate", "directml").splitlines())) <= 80


def test_ops_follows_delegates_and_composites(opshim):
    ops = table(opshim, "--emulate", PROFILE, "aten::[alms]*")
    assert ops["aten::mm"][1] == "native"
    assert ops["aten::linear"][1] == "native"
    assert ops["aten::add.Tensor"][1] == "failed"
    assert ops["aten::amax"][1] == "missing"
    assert ops["aten::logsumexp"][1:] == ("composite", None)


def test_ops_offers_opencl_kernels_only_where_they_reach_the_memory(opshim):
    routes = {name: table(opshim, "--emulate", name, "erfinv.out") for name in ("ocl", "webgpu")}
    assert routes["ocl"]["aten::erfinv.out"][2] == "opencl"
    assert routes["webgpu"]["aten::erfinv.out"][2] != "opencl"


@pytest.mark.parametrize("name", shipped_profiles())
def test_ops_by_family(opshim, name):
    ops = table(opshim, "--emulate", name, "fft", "--gaps")
    assert all(family == "fft" and status != "native" for family, status, _ in ops.values())
    assert "aten::_fft_r2c" in ops.keys() | load_profile(name).kernels


def test_ops_suggests_a_name(opshim):
    assert "Did you mean softmax" in opshim("ops", "--emulate", "ocl", "sofmax")


def test_explain_takes_the_message_itself(opshim):
    message = "The operator 'aten::roll' is not currently implemented for the MPS device"
    assert [row["op"] for row in opshim("explain", message, "--format", "json")["ops"]] == [
        "aten::roll"
    ]


def test_explain_refuses_a_large_file_before_reading_it(opshim, monkeypatch):
    monkeypatch.setattr("opshim.cli.explain.SIZE_LIMIT", 1024)
    Path("big.log").write_bytes(b"x" * 1025)
    assert "larger than the limit of 1 KiB" in opshim("explain", "big.log", status=2)
