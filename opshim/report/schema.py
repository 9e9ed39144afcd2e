"""What a saved report must hold. Each error names the first thing that is wrong, and where."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from opshim._base.errors import InputError

FORMAT = 1
SIZE_LIMIT = 64 * 2**20

STATUSES = ("native", "missing", "failed", "wrong")
ROUTES = ("native", "custom", "decomposition", "opencl", "cpu", "none")
PHASES = ("forward", "backward", "optimizer")
#: How a run's results were checked against the CPU's, from the least to the most.
VERIFIED = (False, "once", True)
#: The reason of a row that the backend could have served. It is no gap.
FOR_SPEED = "opshim's kernels are faster here"

_DEEPEST = 64  # unknown keys are copied and saved again, both by recursion


class _Rule(NamedTuple):
    wanted: str
    accepts: Callable[[Any], bool]


def _one_of(choices: tuple[str, ...]) -> _Rule:
    return _Rule(f"one of {', '.join(choices)}", lambda value: value in choices)


def _list_of(wanted: str, item: _Rule) -> _Rule:
    return _Rule(wanted, lambda value: isinstance(value, list) and all(map(item.accepts, value)))


_TEXT = _Rule("a string", lambda value: isinstance(value, str))
_NAME = _Rule("a name", lambda value: isinstance(value, str) and bool(value.strip()))
_FLAG = _Rule("true or false", lambda value: isinstance(value, bool))
_OBJECT = _Rule("an object", lambda value: isinstance(value, dict))
_LIST = _Rule("a list", lambda value: isinstance(value, list))
_COUNT = _Rule("a whole number, 0 or more", lambda value: type(value) is int and 0 <= value < 2**63)
_TIME = _Rule("a number, 0 or more", lambda v: type(v) in (int, float) and 0 <= v < 2**63)
_TEXTS = _list_of("a list of strings", _TEXT)

_REPORT = {"backend": _OBJECT, "ops": _LIST}
_REPORT_OPTIONAL = {
    "environment": _OBJECT,
    "faults": _list_of("a list of objects", _OBJECT),
    "notes": _TEXTS,
    "traced": _FLAG,
    "verified": _Rule('true, false or "once"', lambda v: isinstance(v, bool) or v == "once"),
    "seconds": _TIME,
    "error": _TEXT,
}
_BACKEND = {"name": _TEXT, "emulated": _FLAG}
_BACKEND_OPTIONAL = {"version": _TEXT, "device": _TEXT}
_ROW = {"op": _NAME, "status": _one_of(STATUSES), "route": _one_of(ROUTES), "calls": _COUNT}
_ROW_OPTIONAL = {
    "phases": _list_of(f"a list of {', '.join(PHASES)}", _one_of(PHASES)),
    "via": _TEXTS,
    "seconds": _TIME,
    "bytes_copied": _COUNT,
    "modules": _TEXTS,
    "lines": _TEXTS,
    "signatures": _TEXTS,
    "reason": _TEXT,
    "reproduction": _TEXT,
}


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
    _check(data, _REPORT, _REPORT_OPTIONAL, source, "")
    _check(data["backend"], _BACKEND, _BACKEND_OPTIONAL, source, "backend.")
    seen = set()
    for index, row in enumerate(data["ops"]):
        if not isinstance(row, dict):
            raise InputError(f"{source} is damaged: ops[{index}] is {_quote(row)}, not an object")
        _check(row, _ROW, _ROW_OPTIONAL, source, f"ops[{index}].")
        key = row["op"], row["status"], row["route"]
        if key in seen:
            raise InputError(f"{source} is damaged: ops[{index}] repeats the row {_quote(key)}")
        seen.add(key)


def _check(
    data: dict[str, Any],
    required: dict[str, _Rule],
    optional: dict[str, _Rule],
    source: str,
    prefix: str,
) -> None:
    for key, rule in (required | optional).items():
        if key in optional and data.get(key) is None:
            continue
        if key not in data:
            raise InputError(f"{source} is damaged: {prefix}{key} is missing")
        if not rule.accepts(data[key]):
            found = _quote(data[key])
            raise InputError(f"{source} is damaged: {prefix}{key} is {found}, not {rule.wanted}")


def _too_deep(data: Any) -> bool:
    level = [data]
    for _ in range(_DEEPEST):
        groups = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
    return bool(level)


def _quote(value: Any) -> str:
    text = json.dumps(value, default=repr)
    return text if len(text) <= 80 else f"{text[:77]}..."
