"""The messages in which backends report trouble, each by its telling words."""

import re
from dataclasses import dataclass
from functools import cached_property

# What wrapping and quoting leave between, and inside, the words of a cleaned message.
NOISE = b" \n~'>"


@dataclass(frozen=True)
class Phrase:
    words: str

    @cached_property
    def squeezed(self) -> bytes:
        return self.words.lower().encode().translate(None, NOISE)

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        """Finds the words in lower-case text, however they were wrapped."""
        letters = (re.escape(bytes([letter])) for letter in self.squeezed)
        return re.compile((b"[%b]*" % NOISE).join(letters))


@dataclass(frozen=True)
class Form(Phrase):
    """A message that names an op: between `head` and the words, or else after the words."""

    kind: str
    head: str = ""
    key: str = ""  # the backend, for a message that does not go on to name it


# Those with a head come first: they know where a name ends, so their reading of it wins.
FORMS = (
    Form("with arguments from", "dispatcher", head="could not run"),
    Form("is not currently supported on", "fallback", head="operator"),
    Form("is not currently implemented for", "unimplemented", head="operator"),
    Form("is not current implemented for", "unimplemented", head="operator"),
    Form("on the XPU backend is falling back", "fallback", head="operator", key="XPU"),
    Form("appears to be a view operator", "view", head="operator"),
    Form("is not implemented", "derivative", head="derivative for"),
    Form("to ONNX opset", "onnx", head="exporting the operator"),
    Form("Silent fallback detected for operation:", "fallback", key="vulkan"),
    Form("not lowered:", "fallback", key="XLA"),
    Form("write it yourself with @opshim.register(", "unserved"),
    Form("could not run", "named"),
)


@dataclass(frozen=True)
class Symptom(Phrase):
    """A failure that names no op."""

    backend: str
    meaning: str
    fix: str
    then: str = ""  # a pattern that the squeezed text after the words must match
    generic: bool = False  # other software says this too


_REFUSED = "A kernel refused its input: a dtype, a shape or a layout that it does not handle."
_RESCUE = "patch() catches the error, names the op and serves the call by another route."
_FLOAT64 = 'patch() keeps float64 tensors on the CPU; float64="downcast" makes them float32.'
_GUARD = "patch() keeps the calls that the backend's profile knows to abort away from the kernel."

SYMPTOMS = (
    Symptom("bad optional access", "directml", _REFUSED, _RESCUE, generic=True),
    Symptom("The parameter is incorrect", "directml", _REFUSED, _RESCUE, generic=True),
    Symptom("Unknown error -2147024809", "directml", _REFUSED, _RESCUE),
    Symptom(
        "UnicodeDecodeError",
        "directml",
        f"{_REFUSED} Windows gave the reason in a language that torch could not decode.",
        _RESCUE,
        then=r".{0,60}position0(?!\d)",
        generic=True,
    ),
    Symptom("does not support Double (Float64)", "directml", "This GPU has no float64.", _FLOAT64),
    Symptom(
        "Invalid or unsupported data type",
        "directml",
        "A tensor's dtype, often a complex one, is unknown to DirectML, which aborts the process.",
        _GUARD,
    ),
    Symptom(
        "rank <= DML_TENSOR_DIMENSION_COUNT_MAX",
        "directml",
        "A tensor has more dimensions than DirectML allows, which aborts the process.",
        _GUARD,
    ),
    Symptom(
        "Cannot set version_counter for inference tensor",
        "directml",
        "Some DirectML kernels fail under torch.inference_mode().",
        "patch() routes around them. torch.no_grad() avoids the fault too.",
    ),
    Symptom(
        "doesn't support float64",
        "mps",
        "MPS has no float64. PYTORCH_ENABLE_MPS_FALLBACK does not help.",
        _FLOAT64,
    ),
    Symptom(
        "Output channels > 65536 not supported",
        "mps",
        "A convolution is larger than MPS allows. PYTORCH_ENABLE_MPS_FALLBACK does not help.",
        _RESCUE,
    ),
    Symptom("Required aspect fp64 is not supported", "xpu", "This GPU has no float64.", _FLOAT64),
    Symptom(
        "Torch not compiled with CUDA enabled",
        "",
        "The script names CUDA, which this build of torch does not have.",
        "`opshim run train.py` sends its CUDA calls to your device, without edits.",
    ),
)

#: Text in a path or an import that gives away which backend PrivateUse1 is.
TRACES = {
    b"directml": "directml",
    b"pytorch_ocl": "ocl",
    b"dlprim": "ocl",
    b"torchvulkan": "vulkan",
    b"torch_webgpu": "webgpu",
    b"torch_npu": "npu",
}
