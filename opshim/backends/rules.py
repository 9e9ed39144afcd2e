"""A known fault as data: which op, under what conditions, and how it is known. Imports no torch."""

from __future__ import annotations

import platform
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from opshim._base.errors import InputError

OP_NAME = re.compile(r"\w+::\w+(\.\w+)?", re.ASCII)

# Besides an argument's name, a condition can be about one of these groups of tensors.
ANY_TENSOR = "*"
ANY_INPUT = "*input"
ANY_OUT = "*out"
ANY_WRITTEN = "*written"
GROUPS = {
    ANY_TENSOR: "a tensor",
    ANY_INPUT: "an input",
    ANY_OUT: "an out= tensor",
    ANY_WRITTEN: "a written tensor",
}

Check = Callable[[Any], bool]


def is_text(value: Any) -> bool:
    return isinstance(value, str)


def is_flag(value: Any) -> bool:
    return isinstance(value, bool)


def is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def is_op_name(value: Any) -> bool:
    return is_text(value) and OP_NAME.fullmatch(value) is not None


def exact_name(name: str) -> str:
    """The dispatcher's name of an op, as a rule spells it to leave the other overloads out."""
    return name if "." in name else f"{name}.default"


def list_of(check: Check) -> Check:
    return lambda value: isinstance(value, list | tuple) and all(map(check, value))


# A misspelt dtype would make its rule match nothing. Those of a later torch must still load.
_DTYPE = re.compile(r"bool|(q?u?int|b?float|complex|bits)\d\w*", re.ASCII)
DTYPE_NAMES = (
    list_of(lambda value: is_text(value) and _DTYPE.fullmatch(value) is not None),
    "a list of dtype names, such as float64",
)


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _pair_of(first: Check, second: Check) -> Check:
    return lambda value: (
        isinstance(value, list | tuple) and len(value) == 2 and first(value[0]) and second(value[1])
    )


def _is_bound(value: Any) -> bool:
    return value is None or type(value) is int or is_text(value)


def _is_specifier(value: Any) -> bool:
    try:
        return is_text(value) and SpecifierSet(value) is not None
    except InvalidSpecifier:
        return False


def checked(what: str, data: Any, kinds: Mapping[str, tuple[Check, str]]) -> dict[str, Any]:
    """The keys of `data` that `kinds` names, each checked, with lists made tuples."""
    if not isinstance(data, Mapping):
        raise InputError(f"{what} must be an object, not {type(data).__name__}")
    values = {}
    for key, (check, expected) in kinds.items():
        value = data.get(key)
        if value is None:
            continue
        if not check(value):
            raise InputError(f"{what}: {key!r} must be {expected}, not {value!r:.60}")
        values[key] = tuple(value) if isinstance(value, list) else value
    return values


def _refuse_unknown(what: str, data: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    # A misspelt key would silently widen the rule to every call.
    for key in data:
        if key not in known:
            raise InputError(f"{what} has the unknown key {key!r:.40}; known: {', '.join(known)}")


def _set_fields(record: Any) -> dict[str, Any]:
    values = ((field, getattr(record, field.name)) for field in fields(record))
    return {
        field.name: list(value) if isinstance(value, tuple) else value
        for field, value in values
        if value != field.default
    }


_CONDITION_KINDS: dict[str, tuple[Check, str]] = {
    "arg": (
        lambda value: is_text(value) and (value in GROUPS or value.isidentifier()),
        f"an argument's name or one of {', '.join(GROUPS)}",
    ),
    "dtype": DTYPE_NAMES,
    "rank": (list_of(is_count), "a list of ranks"),
    "axes": (_pair_of(_is_bound, _is_bound), "a start and a stop: numbers, names or null"),
    "times": (_pair_of(is_text, lambda axis: type(axis) is int), "an argument's name and an axis"),
    "min_rank": (is_count, "a whole number"),
    "max_size": (is_count, "a whole number"),
    "min_size": (is_count, "a whole number"),
    "min_numel": (is_count, "a whole number"),
    "contiguous": (is_flag, "true or false"),
    "empty": (is_flag, "true or false"),
    "shape_unlike": (is_text, "an argument's name"),
    "dtype_unlike": (is_text, "an argument's name"),
    "promotes": (is_text, "an argument's name"),
    "holds": (is_text, "an argument's name"),
    "indivisible_by": (is_text, "an argument's name"),
    "not_dividing": (is_text, "an argument's name"),
    "on_cpu": (is_flag, "true or false"),
    "offset": (is_flag, "true or false"),
    "unaligned": (lambda value: is_count(value) and value > 0, "a number of bytes"),
    "items": (list_of(_is_plain), "a list of numbers, strings, booleans or null"),
    "above": (_is_number, "a number"),
    "below": (_is_number, "a number"),
    "number": (is_flag, "true or false"),
    "given": (is_flag, "true or false"),
    "value": (list_of(_is_plain), "a list of numbers, strings, booleans or null"),
}


_PHRASES: dict[str, Any] = {
    "dtype": "is {}",
    "rank": "has rank {}",
    "min_rank": "has rank {} or more",
    "min_size": "has a size of {} or more",
    "min_numel": "has {} or more elements",
    "contiguous": {True: "is contiguous", False: "is not contiguous"},
    "empty": {True: "is empty", False: "is not empty"},
    "shape_unlike": "differs from {} in shape",
    "dtype_unlike": "differs from {} in dtype",
    "promotes": "promotes the dtype of {}",
    "holds": "holds the value of {}",
    "max_size": "has no size above {}",
    "indivisible_by": "has a size that {} does not divide",
    "not_dividing": "has a size that does not divide {}",
    "on_cpu": {True: "is on the CPU", False: "is on the device"},
    "offset": {True: "starts inside its storage", False: "starts where its storage does"},
    "unaligned": "does not start at a multiple of {} bytes",
    "items": "begins with {}",
    "above": "is above {}",
    "below": "is below {}",
    "number": {True: "is a number", False: "is a tensor on the device"},
    "given": {True: "is given", False: "is not given"},
    "value": "is {}",
}


def _phrase(test: str, value: Any) -> str:
    if isinstance(value, bool):
        return _PHRASES[test][value]
    if isinstance(value, list):
        value = (", " if test == "items" else " or ").join(map(str, value))
    return _PHRASES[test].format(value)


@dataclass(frozen=True)
class Condition:
    """Holds when the argument `arg`, or one tensor of it, passes every test that is set."""

    arg: str = ANY_TENSOR
    dtype: tuple[str, ...] = ()
    rank: tuple[int, ...] = ()
    min_rank: int | None = None
    min_size: int | None = None
    min_numel: int | None = None
    contiguous: bool | None = None
    empty: bool | None = None
    shape_unlike: str | None = None
    dtype_unlike: str | None = None
    holds: str | None = None
    given: bool | None = None
    value: tuple[Any, ...] = ()
    #: The slice of the shape that `min_rank`, `min_size`, `max_size` and `min_numel` measure.
    axes: tuple[int | str | None, ...] = ()
    #: An argument and its axis, whose size multiplies the count that `min_numel` tests.
    times: tuple[Any, ...] = ()
    max_size: int | None = None
    indivisible_by: str | None = None
    not_dividing: str | None = None
    on_cpu: bool | None = None
    offset: bool | None = None
    items: tuple[Any, ...] = ()
    unaligned: int | None = None
    above: float | None = None
    below: float | None = None
    promotes: str | None = None
    number: bool | None = None

    def __str__(self) -> str:
        tests = [_phrase(*test) for test in _set_fields(self).items() if test[0] in _PHRASES]
        subject = GROUPS.get(self.arg, self.arg)
        if self.axes:
            subject += f" in axes {':'.join('' if end is None else str(end) for end in self.axes)}"
        if self.times:
            subject += " times axis {1} of {0}".format(*self.times)
        return f"{subject} {' and '.join(tests)}"

    def to_dict(self) -> dict[str, Any]:
        return {"arg": self.arg, **_set_fields(self)}

    @classmethod
    def from_dict(cls, data: Any, what: str = "a condition") -> Condition:
        values = checked(what, data, _CONDITION_KINDS)
        _refuse_unknown(what, data, _CONDITION_KINDS)
        return cls(**values)


_FAULT_KINDS: dict[str, tuple[Check, str]] = {
    "op": (is_op_name, "a name such as aten::mm or aten::sum.IntList_out"),
    "status": (
        lambda value: value in ("failed", "wrong", "missing"),
        "'failed', 'wrong' or 'missing'",
    ),
    "reason": (is_text, "text"),
    "evidence": (lambda value: value in ("observed", "reported"), "'observed' or 'reported'"),
    "when": (lambda value: isinstance(value, list | tuple), "a list of conditions"),
    "inference_mode": (is_flag, "true or false"),
    "aborts": (is_flag, "true or false"),
    "avoid": (list_of(is_text), "a list of routes"),
    "versions": (_is_specifier, "a version range such as <=0.2.1"),
    "torch_versions": (_is_specifier, "a version range such as <2.5"),
    "macos_versions": (_is_specifier, "a version range such as <15"),
    "source": (is_text, "text"),
}


@dataclass(frozen=True)
class Fault:
    """A kernel that raises, aborts or lies on the calls that meet all the conditions `when`.

    An `op` without an overload covers all its overloads; `.default` names the nameless one alone.
    """

    op: str
    status: str
    reason: str = ""
    evidence: str = "observed"
    when: tuple[Condition, ...] = ()
    inference_mode: bool | None = None
    aborts: bool = False
    #: Routes that were seen to go wrong on such a call too.
    avoid: tuple[str, ...] = ()
    versions: str = ""
    torch_versions: str = ""
    macos_versions: str = ""
    #: Where a fault that is only reported can be read about.
    source: str = ""

    @property
    def condition(self) -> str:
        """When the rule holds, in words. Empty if it always does."""
        parts = [str(condition) for condition in self.when]
        if self.inference_mode is not None:
            parts.append(f"{'under' if self.inference_mode else 'outside'} inference_mode")
        return ", ".join(parts)

    def applies_to(self, backend_version: str | None, torch_version: str | None) -> bool:
        return (
            _within(backend_version, self.versions)
            and _within(torch_version, self.torch_versions)
            and (not self.macos_versions or _within(platform.mac_ver()[0], self.macos_versions))
        )

    def to_dict(self) -> dict[str, Any]:
        data = {"op": self.op, "status": self.status, "evidence": self.evidence}
        data |= _set_fields(self)
        return {**data, "when": [condition.to_dict() for condition in self.when]}

    @classmethod
    def from_dict(cls, data: Any) -> Fault:
        return cls(**_rule_values("fault", data, _FAULT_KINDS, "status", "a 'status'"))


_SLOW_KINDS: dict[str, tuple[Check, str]] = {
    "op": _FAULT_KINDS["op"],
    "platforms": (list_of(is_text), "a list of names of OpenCL platforms"),
    "when": _FAULT_KINDS["when"],
    "versions": _FAULT_KINDS["versions"],
}


@dataclass(frozen=True)
class Slow:
    """A kernel that is right, but much slower than opshim's on the calls that meet `when`."""

    op: str
    #: The OpenCL platforms on which that was measured. It may not hold on any other.
    platforms: tuple[str, ...]
    when: tuple[Condition, ...] = ()
    versions: str = ""

    def applies_to(self, backend_version: str | None, torch_version: str | None) -> bool:
        return _within(backend_version, self.versions)

    def to_dict(self) -> dict[str, Any]:
        return {**_set_fields(self), "when": [condition.to_dict() for condition in self.when]}

    @classmethod
    def from_dict(cls, data: Any) -> Slow:
        return cls(**_rule_values("slow kernel", data, _SLOW_KINDS, "platforms", "'platforms'"))


def _rule_values(
    noun: str, data: Any, kinds: Mapping[str, tuple[Check, str]], needed: str, wording: str
) -> dict[str, Any]:
    values = checked(f"a {noun}", data, kinds)
    if "op" not in values or needed not in values:
        raise InputError(f"a {noun} needs an 'op' and {wording}")
    what = f"the {noun} of {values['op']}"
    _refuse_unknown(what, data, kinds)
    values["when"] = tuple(Condition.from_dict(item, what) for item in values.get("when", ()))
    return values


def _within(version: str | None, specifier: str) -> bool:
    """An unknown version counts as affected: a needless detour is better than a wrong number."""
    if not specifier or not version:
        return True
    try:
        # 0.2.5.dev240914 is how torch-directml spells its release 0.2.5.
        parsed = Version(version)
    except InvalidVersion:
        return True
    allowed = SpecifierSet(specifier, prereleases=True)
    return Version(parsed.base_version) in allowed or (
        specifier.startswith("==") and parsed in allowed
    )
