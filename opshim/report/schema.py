"""What a saved report must hold. Each error names the first thing that is wrong, and where."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from opshim._base.errors import InputError
from opshim._base.validation import convert, one_of

FORMAT = 1
SIZE_LIMIT = 64 * 2**20

STATUSES = ("native", "missing", "failed", "wrong")
ROUTES = ("native", "custom", "decomposition", "opencl", "cpu", "none")
PHASES = ("forward", "backward", "optimizer")
#: Work on checkpoints, which is no phase of a step. Earlier releases refuse any further phase.
IO = ("save", "load")
#: How a run's results were checked against the CPU's, from the least to the most.
VERIFIED = (False, "once", True)
#: The reason of a row that the backend could have served. It is no gap.
FOR_SPEED = "opshim's kernels are faster here"

_DEEPEST = 64  # unknown keys are copied and saved again, both by recursion

_Text = Annotated[str, Meta(description="a string")]
_Texts = Annotated[tuple[str, ...], Meta(description="a list of strings")]
_Count = Annotated[int, Meta(ge=0, le=2**63 - 1, description="a whole number, 0 or more")]
_Time = Annotated[float, Meta(ge=0, lt=2.0**63, description="a number, 0 or more")]
_Phase = Annotated[str, one_of(PHASES, "a phase")]
_Io = Annotated[str, one_of(IO, "save or load")]
_Places = Annotated[tuple[tuple[str, str], ...], Meta(description="a list of [module, line]")]
_Once = Annotated[str, one_of(("once",), '"once"')]


@dataclass
class _Report:
    backend: dict
    ops: list
    environment: dict | None = None
    faults: Annotated[tuple[dict, ...], Meta(description="a list of objects")] = ()
    notes: _Texts = ()
    traced: bool = True
    verified: Annotated[bool | _Once, Meta(description='true, false or "once"')] = False
    seconds: _Time = 0
    error: _Text = ""
    stopped_in: _Text = ""
    command: _Texts = ()
    tracker: _Text = ""


@dataclass
class _Backend:
    name: _Text
    emulated: bool
    version: _Text = ""
    device: _Text = ""


@dataclass
class _Row:
    op: Annotated[str, Meta(pattern=r"\S", description="a name")]
    status: Annotated[str, one_of(STATUSES, f"one of {', '.join(STATUSES)}")]
    route: Annotated[str, one_of(ROUTES, f"one of {', '.join(ROUTES)}")]
    calls: _Count
    phases: Annotated[tuple[_Phase, ...], Meta(description=f"a list of {', '.join(PHASES)}")] = ()
    via: _Texts = ()
    seconds: _Time = 0
    bytes_copied: _Count = 0
    modules: _Texts = ()
    lines: _Texts = ()
    signatures: _Texts = ()
    reason: _Text = ""
    reproduction: _Text = ""
    places: _Places = ()
    io: Annotated[tuple[_Io, ...], Meta(description=f"a list of {', '.join(IO)}")] = ()


def own_route(backend: str | None) -> str:
    """The route of a backend's own kernels. One that is made of a route's kernels has its name."""
    return backend if backend in ROUTES and backend != "cpu" else "native"


def least_verified(levels: list[Any]) -> Any:
    """What can be said of several runs together. None stands for a run that does not say."""
    return min(levels, key=(False, None, *VERIFIED[1:]).index)


def kind_of(data: Any) -> str | None:
    """Which of opshim's files `data` looks like: a `report`, a `comparison` or a `profile`."""
    if isinstance(data, dict) and "format" in data:
        for key, kind in (("kernels", "profile"), ("reports", "comparison"), ("ops", "report")):
            if key in data:
                return kind
    return None


def check_format(data: Any, source: str, wanted: str = "report") -> None:
    if not isinstance(data, dict) or "format" not in data:
        raise InputError(f'{source} is not an opshim {wanted}: it has no "format" key')
    version = data["format"]
    if type(version) is not int or version < 1:
        raise InputError(f"{source} is not an opshim {wanted}: its format is {_quote(version)}")
    if version > FORMAT:
        raise InputError(
            f"{source} has format {version}, newer than the format {FORMAT} that this opshim "
            "reads: upgrade opshim"
        )


def check_report(data: Any, source: str) -> None:
    check_format(data, source)
    if _too_deep(data):
        raise InputError(f"{source} is damaged: it is nested more than {_DEEPEST} deep")
    if "ops" not in data and (kind := kind_of(data)):
        raise InputError(f"{source} is a {kind}, not a report")
    _check(data, _Report, source, "")
    _check(data["backend"], _Backend, source, "backend.")
    seen = set()
    for index, row in enumerate(data["ops"]):
        if not isinstance(row, dict):
            raise InputError(f"{source} is damaged: ops[{index}] is {_quote(row)}, not an object")
        _check(row, _Row, source, f"ops[{index}].")
        key = row["op"], row["status"], row["route"]
        if key in seen:
            raise InputError(f"{source} is damaged: ops[{index}] repeats the row {_quote(key)}")
        seen.add(key)


def _check(data: dict[str, Any], record: type, source: str, prefix: str) -> None:
    def complain(key: str, wanted: str) -> str:
        found = f"{_quote(data[key])}, not {wanted}" if key in data else "missing"
        return f"{source} is damaged: {prefix}{key} is {found}"

    convert(data, record, complain)


def _too_deep(data: Any) -> bool:
    level = [data]
    for _ in range(_DEEPEST):
        groups = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
    return bool(level)


def _quote(value: Any) -> str:
    text = json.dumps(value, default=repr)
    return text if len(text) <= 80 else f"{text[:77]}..."
