"""The messages in which backends report trouble, each by its telling words.

Torch's messages that name an op are here, and `common.json` has the other failures of torch and its
libraries. Those of one backend are in the `messages.json` of its folder.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import msgspec

from opshim._base.files import read_json
from opshim.backends import registry
from opshim.tools.explain.causes import CAUSES, KINDS
from opshim.tools.explain.phrases import Phrase

_SIZE_LIMIT = 2**22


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
    also: tuple[str, ...] = ()  # other words for the same failure
    #: The entry of `common.json` that gives the next three, where they are left out.
    topic: str = "refused"
    meaning: str = ""
    fix: str = ""
    cure: Literal["patch", "run", "none", ""] = ""  # which part of opshim helps, if any
    then: str = ""  # a pattern that the squeezed text after the words must match
    generic: bool = False  # other software says this too
    vague: bool = False  # counts only in an error of which nothing better is known


class _Topic(msgspec.Struct, forbid_unknown_fields=True):
    meaning: str
    fix: str
    cure: Literal["patch", "run", "none"]


class _Common(msgspec.Struct, forbid_unknown_fields=True):
    topics: dict[str, _Topic]
    symptoms: tuple[Symptom, ...]


_COMMON = msgspec.convert(read_json(Path(__file__).with_name("common.json"), _SIZE_LIMIT), _Common)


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
            messages = msgspec.convert(read_json(path, _SIZE_LIMIT), Messages)
            named = {messages.cause, messages.library_cause, *messages.key_causes.values()}
            if unknown := {*named, *(form.kind for form in messages.forms)} - {"", *CAUSES, *KINDS}:
                raise ValueError(f"there is no cause {min(unknown)!r}")
            for symptom in messages.symptoms:
                re.compile(symptom.then.encode())
                if symptom.topic not in _COMMON.topics:
                    raise ValueError(f"there is no topic {symptom.topic!r}")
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


def _symptoms() -> Iterator[Symptom]:
    """One for each wording, completed from its topic."""
    sources = {name: messages.symptoms for name, messages in MESSAGES.items()}
    for backend, entries in (sources | {"": _COMMON.symptoms}).items():
        for entry in entries:
            topic = _COMMON.topics[entry.topic]
            whole = replace(
                entry,
                backend=backend,
                also=(),
                meaning=entry.meaning or topic.meaning,
                fix=entry.fix or topic.fix,
                cure=entry.cure or topic.cure,
            )
            yield from (replace(whole, words=words) for words in (entry.words, *entry.also))


# The vague ones come last, when it is known what the others have explained, and last of all those
# that only name a backend.
SYMPTOMS = sorted(_symptoms(), key=lambda symptom: (symptom.vague, symptom.topic == "unclear"))
