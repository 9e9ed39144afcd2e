"""Every form of backend message, in every way that people paste one."""

import html
import io
import json
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opshim._base.errors import InputError
from opshim.tools.explain import cleaning, explain
from opshim.tools.explain.messages import SYMPTOMS
from opshim.tools.explain.phrases import Sieve
from opshim.tools.explain.scanning import scan

OP = "aten::lerp.Scalar_out"
WALL = (
    " This could be because the operator doesn't exist for this backend. '{op}' is only available "
    "for these backends: [{keys}, BackendSelect, Python].\n\n"
    "CPU: registered at /home/ana/build/aten/src/ATen/RegisterCPU.cpp:31188 [kernel]\n"
)


def dispatcher(op=OP, key="PrivateUse1", keys="CPU, Meta"):
    head = f"NotImplementedError: Could not run '{op}' with arguments from the '{key}' backend."
    return head + WALL.format(op=op, keys=keys)


def fallback(op=OP, backend="DML"):
    return (
        f"UserWarning: The operator '{op}' is not currently supported on the {backend} backend "
        "and will fall back to run on the CPU.\n"
    )


FORMS = {
    "dispatcher": (dispatcher(), "privateuse1", "missing"),
    "autograd key": (dispatcher(key="AutogradPrivateUse1"), "privateuse1", "missing"),
    "own name": (dispatcher(key="webgpu"), "webgpu", "missing"),
    "old fork": (dispatcher(key="DML"), "directml", "old_fork"),
    "older fork": (dispatcher(key="UNKNOWN_TENSOR_TYPE_ID"), "directml", "old_fork"),
    "sparse": (dispatcher(key="SparseMPS"), "mps", "sparse"),
    "sparse csr": (dispatcher(key="SparseCsrXPU"), "xpu", "sparse"),
    "quantized": (dispatcher(key="QuantizedCPU"), "cpu", "layout"),
    "cpu key": (dispatcher(key="CPU", keys="PrivateUse1, Meta"), "privateuse1", "no_cpu_kernel"),
    "cpu key, mps": (dispatcher(key="CPU", keys="MPS, Meta"), "mps", "no_cpu_kernel"),
    "cpu key, cuda": (dispatcher(key="CPU", keys="CUDA, Meta"), "cpu", "cpu_tensors"),
    "directml": (fallback(), "directml", "fallback"),
    "mps fallback": (fallback(backend="MPS"), "mps", "fallback"),
    "npu": (fallback(backend="NPU"), "npu", "fallback"),
    "ocl": (
        f"The operator '{OP}' is not currently supported on the ocl backend. Please",
        "ocl",
        "fallback",
    ),
    "mps": (
        f"The operator '{OP}' is not currently implemented for the MPS device. If",
        "mps",
        "missing",
    ),
    "xpu": (
        f"The operator '{OP}' is not currently implemented for the XPU device.",
        "xpu",
        "missing",
    ),
    "early mps": (
        f"The operator '{OP}' is not current implemented for the MPS device.",
        "mps",
        "missing",
    ),
    "xpu debug": (
        f"The operator '{OP} on the XPU backend is falling back to run on the CPU.",
        "xpu",
        "fallback",
    ),
    "vulkan": (
        f"Silent fallback detected for operation: {OP}. Expect it to be slow",
        "vulkan",
        "fallback",
    ),
    "xla": (f"pt-xla-profiler: Op(s) not lowered: {OP},  Please open an issue", "xla", "lowering"),
    "view": (f"The operator {OP} appears to be a view operator, but it has no", None, "view"),
}


def prefixed(prefix, width=60):
    def change(text):
        lines = textwrap.wrap(text, width, break_long_words=False)
        return "".join(f"{prefix}{line}\n" for line in lines)

    return change


def chopped(width):
    return lambda text: "\n".join(text[n : n + width] for n in range(0, len(text), width))


PASTES = {
    "as it is": str,
    "curly": lambda text: text.replace(" '", " \u2018").replace("'", "\u2019"),
    "backticks": lambda text: text.replace("'", "`"),
    "bold": lambda text: text.replace(OP, f"**{OP}**"),
    "bold by underscores": lambda text: text.replace(OP, f"__{OP}__"),
    "escaped underscores": lambda text: text.replace("_", "\\_"),
    "quoted": prefixed("> "),
    "entities": html.escape,
    "entities twice": lambda text: html.escape(html.escape(text)),
    "repr": lambda text: repr(f'"{text}"'),
    "json": lambda text: json.dumps({"message": f"failed\n{text}\n"}),
    "lower case": str.lower,
    "one line": lambda text: f'Traceback:   File "a.py", line 3  y = f(x) {" ".join(text.split())}',
    "pytest": prefixed("E       "),
    "rank": prefixed("[rank1]: "),
    "logger": prefixed("2025-03-01 10:20:30,123 - train - WARNING - "),
    "ci": prefixed("2025-03-01T10:20:30.1234567Z "),
    "colour": lambda text: text.replace(OP, f"\x1b[1;32m{OP}\x1b[0m"),
    "crlf": lambda text: prefixed("")(text).replace("\n", "\r\n"),
    "doubled namespace": lambda text: text.replace("aten::", "aten::aten::"),
    "no namespace": lambda text: text.replace("aten::", ""),
}


def read(text, encoding="utf-8", **options):
    data = text if isinstance(text, bytes) else text.encode(encoding)
    return explain(io.BytesIO(data), **options)


def found(text, *keys, **options):
    rows = read(text, **options).to_dict()["ops"]
    return [tuple(row[key] for key in ("op", *keys)) if keys else row["op"] for row in rows]


@pytest.mark.parametrize("paste", PASTES)
def test_every_form_survives_pasting(paste):
    got = {
        name: found(PASTES[paste](text), "backend", "cause") for name, (text, *_) in FORMS.items()
    }
    assert got == {name: [(OP, *meaning)] for name, (_, *meaning) in FORMS.items()}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_survives_wrapping_inside_words(form):
    text, *meaning = FORMS[form]
    got = {width: found(chopped(width)(text), "backend", "cause") for width in range(20, 130)}
    assert {width: ops for width, ops in got.items() if ops != [(OP, *meaning)]} == {}


@pytest.mark.parametrize(
    "encoding",
    ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "cp1251", "cp932", "gbk"],
)
def test_encodings(encoding):
    text = "C:\\Users\\\u0418\u00e9\u5c71\\a.py: " + PASTES["curly"](fallback())
    assert found(text.encode(encoding, "replace"), "backend") == [(OP, "directml")]


def test_a_log_that_powershell_appended_to():
    first, second = fallback("aten::erfinv.out"), fallback()
    assert found(first.encode() + second.encode("utf-16-le")) == ["aten::erfinv.out", OP]
    assert found(first.encode("utf-16") + second.encode() + b" " * 9) == ["aten::erfinv.out", OP]


@pytest.mark.parametrize(
    ("written", "op"),
    [
        ("aten::thnn_fused_lstm_cell", "aten::_thnn_fused_lstm_cell"),
        ("aten::softmax_backward_data.out", "aten::_softmax_backward_data.out"),
        ("aten::index_put_impl_", "aten::_index_put_impl_"),
        ("aten::index.tensor", "aten::index.Tensor"),
        ("aten::add_.tensor", "aten::add_.Tensor"),
        ("aten::lerp", "aten::lerp"),
        ("aten::_cat", "aten::_cat"),
        ("aten.erfinv.default", "aten::erfinv"),
        ("torchvision::deform_conv2d", "torchvision::deform_conv2d"),
        ("mylib::fancy.out", "mylib::fancy.out"),
    ],
)
def test_names_are_restored(written, op):
    assert found(fallback(written), "nearest") == [(op, None)]


@pytest.mark.parametrize(
    ("text", "nearest"),
    [
        (fallback("aten::replicaton_pad2d.out"), "aten::replication_pad2d.out"),
        (fallback("aten::amax.outt"), "aten::amax.out"),
        ("Could not run 'aten::_thnn_fused_lstm_ce", "aten::_thnn_fused_lstm_cell"),
        (fallback("aten::zzqq_from_the_future"), None),
    ],
)
def test_an_unknown_name_is_kept_and_the_nearest_suggested(text, nearest):
    (row,) = read(text).to_dict()["ops"]
    assert (row["op"] in text, row["nearest"], row["route"]) == (True, nearest, None)
    assert "has no such op" in " ".join(row["notes"])


@pytest.mark.parametrize(
    ("text", "backend"),
    [
        (f"Der Operator \u201e{OP}\u201c wird vom DML-Backend nicht unterst\u00fctzt", "directml"),
        (
            f"MPS \u8bbe\u5907\u672a\u5b9e\u73b0\u8fd0\u7b97\u7b26\u201c{OP}\u201d\u3002",
            "mps",
        ),
        (f"NotImplementedError: Could not run '{OP}' with argu", None),
        (f"{OP}' is not currently implemented for the MPS device", "mps"),
        (OP, None),
        ("lerp.Scalar_out", None),
    ],
)
def test_translated_and_cut_messages(text, backend):
    assert found(text, "backend") == [(OP, backend)]


@pytest.mark.parametrize(
    "listing",
    [
        "aten::roll\naten::erfinv.out\naten::_fft_r2c",
        "- roll\n- erfinv.out\n- _fft_r2c\n",
        "roll\nerfinv.out\n_fft_r2c\nThanks\n",
        "`aten::roll`, `aten::erfinv.out` and `aten::_fft_r2c`.",
        "roll, erfinv.out, _fft_r2c",
    ],
)
def test_a_list_of_names_after_a_message(listing):
    ops = [OP, "aten::roll", "aten::erfinv.out", "aten::_fft_r2c"]
    text = f"{fallback()}The same for:\n{listing}"
    assert found(text, "backend") == [(op, "directml") for op in ops]


def test_two_names_in_one_sentence():
    text = (
        "The operator 'aten::roll' and 'aten::flip' is not currently supported on the DML backend"
    )
    assert found(text, "backend", "notes") == [
        (f"aten::{n}", "directml", []) for n in ("roll", "flip")
    ]


def test_emphasis_is_not_taken_for_an_in_place_op():
    assert found(dispatcher("__aten::erfinv__")) == ["aten::erfinv"]
    assert found(dispatcher("__aten::erfinv___")) == ["aten::erfinv_"]
    assert found(dispatcher("aten::__lshift__")) == ["aten::__lshift__"]


def test_a_missing_allocator_means_that_no_backend_is_loaded():
    op = "aten::empty.memory_format"
    assert found(dispatcher(op), "cause", "route") == [(op, "not_loaded", "none")]
    assert found(dispatcher(op, "SparseMPS"), "cause", "route") == [(op, "sparse", "cpu")]


def test_xla_lists_several():
    text = "Op(s) not lowered: aten::nonzero, aten::_local_scalar_dense,  Please open an issue."
    assert found(text, "cause") == [
        (f"aten::{n}", "lowering") for n in ("nonzero", "_local_scalar_dense")
    ]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ValueError: too many values to unpack\n",
        "step, loss, mean, std\n1, 0.5, 0.1, 0.2\n2, 0.4, 0.1, 0.2\n",
        "        aten::addmm        12.50%       1.2ms\n",
        "  %5 : Tensor = aten::relu(%4)\n",
        "frame #3: c10d::ProcessGroupGloo::runLoop(int) + 0x10\nc10d::ops::allreduce\n",
        "UnicodeDecodeError: 'utf-8' codec can't decode byte 0xff in position 1042",
    ],
)
def test_it_says_when_there_is_nothing(text):
    explanation = read(text)
    assert explanation.to_dict()["ops"] == []
    assert "Found no backend error" in explanation.to_text()
    assert "patch()" not in explanation.to_text()


def test_a_missing_derivative_is_no_gap():
    data = read("RuntimeError: derivative for aten::heaviside is not implemented").to_dict()
    assert (data["ops"], data["lines_to_add"]) == ([], None)
    assert [(row["op"], row["cause"]) for row in data["not_gaps"]] == [
        ("aten::heaviside", "derivative")
    ]


def test_a_broken_fallback_points_at_the_op_before_it():
    ops = ["aten::roll", "aten::amax.out", "aten::_copy_from_and_resize"]
    text = "".join(fallback(op, "ocl") for op in ops)
    assert found(text, "cause", "broke_on")[2] == (ops[2], "broken_fallback", ops[1])


def test_the_lstm_failure_of_directml_is_one_finding():
    op = "aten::_thnn_fused_lstm_cell"
    text = fallback(op) + dispatcher(op, "CPU", "CUDA, PrivateUse1, Meta")
    assert found(text, "backend", "cause", "count") == [(op, "directml", "no_cpu_kernel", 2)]


def test_the_backend_is_learnt_from_a_path_or_given():
    path = 'File "C:\\venv\\site-packages\\torch_directml\\nn.py", line 3\n'
    assert found(path + dispatcher(), "backend") == [(OP, "directml")]
    assert found(dispatcher(), "backend", backend="ocl") == [(OP, "ocl")]
    assert found(fallback(backend="MPS"), "backend", backend="ocl") == [(OP, "mps")]


def test_a_newer_release_is_recommended_only_if_it_has_the_kernel():
    assert found(fallback("aten::amax.out"), "fixed_in_newest") == [("aten::amax.out", True)]
    assert "What to do\ntorch-directml 0.2.5" in read(fallback("aten::amax.out")).to_text()
    assert found(fallback(), "fixed_in_newest") == [(OP, False)]
    assert "What to do\ntorch-directml 0.2.5" not in read(fallback()).to_text()


def test_routes():
    ops = {OP: "decomposition", "aten::_linalg_svd.U": "cpu", "torchvision::roi_align": "cpu"}
    assert dict(found("".join(map(fallback, ops)), "route")) == ops
    assert "with opshim.patch():" in read(fallback()).to_text()


def test_the_old_fork_is_told_to_upgrade_and_not_to_patch():
    text = read(dispatcher(key="DML")).to_text()
    assert "torch-directml" in text
    assert "with opshim.patch()" not in text


@pytest.mark.parametrize(
    ("text", "backend"),
    [
        ("RuntimeError: bad optional access", "directml"),
        ("RuntimeError: The parameter is incorrect.", "directml"),
        ("RuntimeError: Unknown error -2147024809", "directml"),
        (
            "UnicodeDecodeError: 'utf-8' codec can't decode byte 0xb2 in position 0: invalid",
            "directml",
        ),
        ("The GPU device does not support Double (Float64) operations!", "directml"),
        ("[F dml_util.cc:118] Invalid or unsupported data type ComplexFloat.", "directml"),
        ("Check failed: rank <= DML_TENSOR_DIMENSION_COUNT_MAX", "directml"),
        ("RuntimeError: Cannot set version_counter for inference tensor", "directml"),
        ("as the MPS framework doesn't support float64. Please use float32", "mps"),
        ("Output channels > 65536 not supported at the MPS device.", "mps"),
        ("RuntimeError: Required aspect fp64 is not supported on the device", "xpu"),
        ("AssertionError: Torch not compiled with CUDA enabled", None),
    ],
)
def test_failures_that_name_no_op(text, backend):
    for name, paste in {**PASTES, **{width: chopped(width) for width in range(15, 50)}}.items():
        data = read(paste(text)).to_dict()
        assert ([row["backend"] for row in data["symptoms"]], data["ops"]) == ([backend], []), name


def test_every_listed_wording_is_found():
    plain = [symptom for symptom in SYMPTOMS if not symptom.then]
    missed = [s.words for s in plain if not read(f"RuntimeError: {s.words}.").symptoms]
    assert len(plain) > 200 and missed == []


@pytest.mark.parametrize("offset", range(9))
def test_the_sieve_finds_a_phrase_at_any_offset(offset):
    phrases = [b"abcdefghijklmnopq"[:length] for length in range(1, 18)]
    for n, phrase in enumerate(phrases, 1):
        assert Sieve(phrases).found_in(b"." * offset + phrase) == set(phrases[:n])


@pytest.mark.parametrize(
    ("text", "cure", "advice"),
    [
        ("RuntimeError: MPS backend out of memory (MPS allocated: 7 GiB)", "none", "smaller batch"),
        ("torch.OutOfMemoryError: XPU out of memory. Tried", "none", "smaller batch"),
        ("RuntimeError: The GPU device instance has been suspended.", "none", "Restart"),
        ("ImportError: DLL load failed while importing torch_directml_native", "none", "2.4.1"),
        ("LogicError: clGetPlatformIDs failed: PLATFORM_NOT_FOUND_KHR", "none", "opshim doctor"),
        ("[F101 dml_util.cc:118] Invalid or unsupported data type BFloat16.", "patch", "bfloat16"),
        ("RuntimeError: the dimesion of at::Tensor must be 4 or lower", "patch", "dimensions"),
        ("RuntimeError: don't know how to restore data location of", "patch", "map_location"),
        ("RuntimeError: Attempting to deserialize object on a CUDA device", "run", "map_location"),
        ("RuntimeError: add: expected 'out' to be MPS, but got cpu", "none", "two devices"),
        ("RuntimeError: FFT operations are only supported on MacOS 14+", "patch", "newer macOS"),
        ("RuntimeError: conv_mps: x and weight must be on the same device", "none", "two devices"),
        ("RuntimeError: Distributed package doesn't have NCCL built in", "run", "gloo"),
        ("RuntimeError: frobnicate with 7 groups is broken on MPS", "patch", "another route"),
    ],
)
def test_it_says_whether_opshim_helps_and_what_does(text, cure, advice):
    explanation = read(text)
    said = " ".join(explanation.to_text().split())
    assert [symptom.cure for symptom in explanation.symptoms] == [cure]
    assert advice in said
    assert ("opshim cannot cure this" in said) == (cure == "none")
    assert ("with opshim.patch():" in said) == (cure == "patch")


@pytest.mark.parametrize(
    "warning",
    [
        "Warning: caught exception 'Torch not compiled with CUDA enabled', monitor is off\n",
        "10:20:30 WARNING AssertionError: Torch not compiled with CUDA enabled\n",
        fallback(),
    ],
)
def test_the_fatal_error_comes_before_a_warning(warning):
    fatal = "RuntimeError: The GPU device instance has been suspended.\n"
    for log in (warning + fatal, fatal + warning):
        explanation = read(log)
        assert "suspended" in explanation.document().blocks[1].text
        assert explanation.unknown_error is None


def test_the_last_error_comes_first():
    first, last = "AssertionError: Torch not compiled with CUDA enabled\n", dispatcher()
    assert "no kernel" in read(first + last).document().blocks[1].text
    assert "CUDA" in read(last + first).document().blocks[1].text


def test_a_warning_is_not_passed_off_as_the_cause_of_an_unknown_error():
    explanation = read(f"{fallback()}Traceback (most recent call last):\nKeyError: 'labels'\n")
    assert explanation.unknown_error == "KeyError"
    assert "not one that explain knows" in explanation.document().blocks[1].text


def test_vague_words_count_only_in_an_error():
    assert read("Training on MPS device\nKeyError: 'labels'\nSaved for MPS\n").symptoms == []


def test_no_user_name_comes_out():
    explanation = read("C:\\Users\\ana\\train.py:3: " + dispatcher())
    for format in ("table", "markdown", "json"):
        assert "ana" not in explanation.render(format)


@pytest.mark.parametrize("chunk", [700, 4099, 9973])
def test_each_message_counts_once_wherever_the_chunks_end(chunk, monkeypatch):
    monkeypatch.setattr(cleaning, "CHUNK", chunk)
    vulkan = FORMS["vulkan"][0].replace(OP, "aten::_int_mm")
    text = "".join(f"step {n} {'.' * (n % 97)}\n{fallback()}{vulkan}\n" for n in range(500))
    for form in (text, text.replace("\n", " ")):
        for encoding in ("utf-8", "utf-16"):
            assert found(form.encode(encoding), "count") == [(OP, 500), ("aten::_int_mm", 500)]


def test_noise_does_not_crowd_out_a_late_error():
    noise = "".join(f"calling aten::mm\nword{n}\ncalling aten::x{n}\n" for n in range(5000))
    data = read(noise + fallback()).to_dict()
    assert data["ops"][-1]["op"] == OP
    assert data["complete"] is False


@pytest.mark.parametrize("unit", [" ", "\u5c71", "1", "[1", "ab,", "aten::", "&amp;", "\\"])
def test_a_long_run_of_one_thing_is_passed_over(unit):
    """A pattern that backtracks would take hours here."""
    assert found(f"\n{unit * 300_000}!\n{fallback()}")[-1] == OP


def test_a_stream_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(cleaning, "SIZE_LIMIT", 2**20)
    with pytest.raises(InputError, match="larger than the limit of 1 MiB"):
        read(b"x" * (2**20 + 1))


def test_a_screenshot_is_refused():
    with pytest.raises(InputError, match="an image"):
        read(b"\x89PNG\r\n\x1a\n")


BITS = ["aten::", "::", ".", "_", "\n", " ", "'", ",", "mm", "~", "\u00e9", "\\", "&#0;", "0"]
BITS += ["Could not run ", "not lowered:", " with arguments from the ", "operator ", "CPU"]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(BITS), max_size=14))
def test_any_text_is_answered(bits):
    assert all("::" in op for op in found("".join(bits)))


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.binary(max_size=200))
def test_any_bytes_are_scanned(data):
    assert scan(cleaning.cleaned(io.BytesIO(b"\xff\xfe" + data), "log")).length >= 0
