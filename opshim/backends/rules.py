"""A known fault as data: which op, under what conditions, and how it is known. Imports no torch."""

from __future__ import annotations

import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any

from msgspec import Meta
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from opshim._base.errors import InputError
from opshim._base.validation import Record, convert, one_of, types_of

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

OpName = Annotated[
    str,
    Meta(
        pattern=r"(?a)^\w+::\w+(\.\w+)?\Z",
        description="a name such as aten::mm or aten::sum.IntList_out",
    ),
]
Count = Annotated[int, Meta(ge=0, description="a whole number")]
# A misspelt dtype would make its rule match nothing. Those of a later torch must still load.
DtypeName = Annotated[str, Meta(pattern=r"(?a)^(bool|(q?u?int|b?float|complex|bits)\d\w*)\Z")]
DTYPE_NAMES = Meta(description="a list of dtype names, such as float64")

_SUBJECT = Meta(
    pattern=r"^([^\W\d]\w*|\*(input|out|written)?)\Z",
    description=f"an argument's name or one of {', '.join(GROUPS)}",
)
_AXES = Meta(min_length=2, max_length=2, description="a start and a stop: numbers, names or null")
_Argument = Annotated[str | None, Meta(description="an argument's name")]
_ArgumentAxis = Annotated[tuple[str, int], Meta(description="an argument's name and an axis")]
_Number = Annotated[int | float | None, Meta(description="a number")]
_Values = Annotated[
    tuple[bool | int | float | str | None, ...],
    Meta(description="a list of numbers, strings, booleans or null"),
]
_RANGE = "a version range such as <=0.2.1"
_Versions = Annotated[str, Meta(description=_RANGE)]
_STATUS = one_of(("missing", "failed", "wrong"), "'missing', 'failed' or 'wrong'")
_EVIDENCE = one_of(("observed", "reported"), "'observed' or 'reported'")


def exact_name(name: str) -> str:
    """The dispatcher's name of an op, as a rule spells it to leave the other overloads out."""
    return name if "." in name else f"{name}.default"


def parse(record: type[Record], data: Any, what: str, **lists: Callable[[Any], Any]) -> Record:
    """A profile or a part of one. `lists` read the items under the keys that hold further parts."""
    if not isinstance(data, Mapping):
        raise InputError(f"{what} must be an object, not {type(data).__name__}")
    nested = [key for key in lists if isinstance(data.get(key), list | tuple)]
    return convert(
        {**data, **{key: tuple(map(lists[key], data[key])) for key in nested}},
        record,
        lambda key, wanted: f"{what}: {key!r} must be {wanted}, not {data.get(key)!r:.60}",
    )


def _refuse_unknown(what: str, data: Mapping[str, Any], record: type) -> None:
    # A misspelt key would silently widen the rule to every call.
    known = types_of(record)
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

    arg: Annotated[str, _SUBJECT] = ANY_TENSOR
    dtype: Annotated[tuple[DtypeName, ...], DTYPE_NAMES] = ()
    rank: Annotated[tuple[Count, ...], Meta(description="a list of ranks")] = ()
    min_rank: Count | None = None
    min_size: Count | None = None
    min_numel: Count | None = None
    contiguous: bool | None = None
    empty: bool | None = None
    shape_unlike: _Argument = None
    dtype_unlike: _Argument = None
    holds: _Argument = None
    given: bool | None = None
    value: _Values = ()
    #: The slice of the shape that `min_rank`, `min_size`, `max_size` and `min_numel` measure.
    axes: Annotated[tuple[int | str | None, ...], _AXES] = ()
    #: An argument and its axis, whose size multiplies the count that `min_numel` tests.
    times: _ArgumentAxis = ()  # type: ignore[assignment]
    max_size: Count | None = None
    indivisible_by: _Argument = None
    not_dividing: _Argument = None
    on_cpu: bool | None = None
    offset: bool | None = None
    items: _Values = ()
    unaligned: Annotated[int, Meta(gt=0, description="a number of bytes")] | None = None
    above: _Number = None
    below: _Number = None
    promotes: _Argument = None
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
        condition = parse(cls, data, what)
        _refuse_unknown(what, data, cls)
        return condition


@dataclass(frozen=True)
class Fault:
    """A kernel that raises, aborts or lies on the calls that meet all the conditions `when`.

    An `op` without an overload covers all its overloads; `.default` names the nameless one alone.
    """

    op: OpName
    status: Annotated[str, _STATUS]
    reason: str = ""
    evidence: Annotated[str, _EVIDENCE] = "observed"
    when: Annotated[tuple[Condition, ...], Meta(description="a list of conditions")] = ()
    inference_mode: bool | None = None
    aborts: bool = False
    #: Routes that were seen to go wrong on such a call too.
    avoid: Annotated[tuple[str, ...], Meta(description="a list of routes")] = ()
    versions: _Versions = ""
    torch_versions: _Versions = ""
    macos_versions: _Versions = ""
    #: Where a fault that is only reported can be read about.
    source: str = ""
    #: The correction in `impls/repairs.py` that makes the kernel's result right.
    repair: str = ""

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
        return _rule(cls, data, "fault", "status", "a 'status'")


@dataclass(frozen=True)
class Slow:
    """A kernel that is right, but much slower than opshim's on the calls that meet `when`."""

    op: OpName
    #: The OpenCL platforms on which that was measured. It may not hold on any other.
    platforms: Annotated[tuple[str, ...], Meta(description="a list of names of OpenCL platforms")]
    when: Annotated[tuple[Condition, ...], Meta(description="a list of conditions")] = ()
    versions: _Versions = ""

    def applies_to(self, backend_version: str | None, torch_version: str | None) -> bool:
        return _within(backend_version, self.versions)

    def to_dict(self) -> dict[str, Any]:
        return {**_set_fields(self), "when": [condition.to_dict() for condition in self.when]}

    @classmethod
    def from_dict(cls, data: Any) -> Slow:
        return _rule(cls, data, "slow kernel", "platforms", "'platforms'")


def _rule(record: type[Record], data: Any, noun: str, needed: str, wording: str) -> Record:
    op = data.get("op") if isinstance(data, Mapping) else ""
    if isinstance(data, Mapping) and (op is None or data.get(needed) is None):
        raise InputError(f"a {noun} needs an 'op' and {wording}")
    what = f"the {noun} of {op}" if isinstance(op, str) and op.isprintable() and op else f"a {noun}"
    rule = parse(record, data, what, when=lambda item: Condition.from_dict(item, what))
    _refuse_unknown(what, data, record)
    for key in ("versions", "torch_versions", "macos_versions"):
        try:
            SpecifierSet(data.get(key) or "")
        except InvalidSpecifier:
            raise InputError(f"{what}: {key!r} must be {_RANGE}, not {data[key]!r:.60}") from None
    return rule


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
