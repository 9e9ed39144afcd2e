"""The messages in which backends report trouble, each by its telling words.

Those of torch are here. Those of one backend are in the `messages.json` of its folder.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec

from opshim._base.files import read_json
from opshim.backends import registry
from opshim.tools.explain.causes import CAUSES, KINDS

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


@dataclass(frozen=True)
class Symptom(Phrase):
    """A failure that names no op."""

    backend: str = ""
    meaning: str = (
        "A kernel refused its input: a dtype, a shape or a layout that it does not handle."
    )
    fix: str = "patch() catches the error, names the op and serves the call by another route."
    then: str = ""  # a pattern that the squeezed text after the words must match
    generic: bool = False  # other software says this too


class Messages(msgspec.Struct, forbid_unknown_fields=True):
    """One `messages.json`. docs/backends.md describes the keys."""

    words: tuple[str, ...] | None = None
    dispatch_keys: tuple[str, ...] = ()
    traces: tuple[str, ...] = ()
    forms: tuple[Form, ...] = ()
    symptoms: tuple[Symptom, ...] = ()
    has_gaps: bool = True
    cause: str = ""
    library_cause: str = ""
    key_causes: dict[str, str] = msgspec.field(default_factory=dict)


def _read() -> dict[str, Messages]:
    found = {spec.name: Messages() for spec in registry.packages().values()}
    for name, path in registry.files("messages.json"):
        try:
            messages = msgspec.convert(read_json(path, 2**22), Messages)
            named = {messages.cause, messages.library_cause, *messages.key_causes.values()}
            if unknown := {*named, *(form.kind for form in messages.forms)} - {"", *CAUSES, *KINDS}:
                raise ValueError(f"there is no cause {min(unknown)!r}")
            for symptom in messages.symptoms:
                re.compile(symptom.then.encode())
            found[name] = messages
        except (ValueError, re.error) as error:
            registry.leave_out(str(path), error)
    return found


MESSAGES = _read()
#: The backend that each word of a log stands for.
WORDS = {w: name for name, m in MESSAGES.items() for w in ((name,) if m.words is None else m.words)}
WITH_GAPS = tuple(name for name, messages in MESSAGES.items() if messages.has_gaps)
OUT_OF_TREE = tuple(name for name in WITH_GAPS if name not in registry.built_in())
#: Text in a path or an import that gives away which backend PrivateUse1 is.
TRACES = {Phrase(trace).squeezed: name for name, m in MESSAGES.items() for trace in m.traces}

_FORMS = (
    Form("with arguments from", "dispatcher", head="could not run"),
    Form("is not currently supported on", "fallback", head="operator"),
    Form("is not currently implemented for", "unimplemented", head="operator"),
    Form("is not current implemented for", "unimplemented", head="operator"),
    Form("appears to be a view operator", "view", head="operator"),
    Form("is not implemented", "derivative", head="derivative for"),
    Form("to ONNX opset", "onnx", head="exporting the operator"),
    *(replace(form, key=name) for name, m in MESSAGES.items() for form in m.forms),
    Form("write it yourself with @opshim.register(", "unserved"),
    Form("could not run", "named"),
)
# Those with a head come first: they know where a name ends, so their reading of it wins.
FORMS = sorted(_FORMS, key=lambda form: not form.head)

SYMPTOMS = (
    *(replace(symptom, backend=name) for name, m in MESSAGES.items() for symptom in m.symptoms),
    Symptom(
        "Torch not compiled with CUDA enabled",
        meaning="The script names CUDA, which this build of torch does not have.",
        fix="`opshim run train.py` sends its CUDA calls to your device, without edits.",
    ),
)
