"""A backend's kernel table and known faults, as a versioned data file. Imports no torch."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from opshim._base.errors import InputError
from opshim._base.files import read_json, write_atomic
from opshim.backends import registry
from opshim.backends.rules import (
    DTYPE_NAMES,
    Count,
    DtypeName,
    Fault,
    OpName,
    Slow,
    parse,
)

FORMAT = 1
SIZE_LIMIT = 32 * 2**20


_Ops = Annotated[frozenset[OpName], Meta(description="a list of names such as aten::mm.out")]
_Dtypes = Annotated[frozenset[DtypeName], DTYPE_NAMES]
_LIST = Meta(description="a list")
_PROBE = Meta(description="a list of [op, right, failed, wrong]")
#: The keys of a saved profile, in order, ahead of its rules.
_KEYS = (
    *("name", "backend", "version", "torch_version", "source", "estimate", "fallback", "max_rank"),
    *("unsupported_dtypes", "lowered_dtypes", "storage_only_dtypes", "unsupported_aborts"),
    *("loses_writes", "autograd_kernels", "kernels"),
)
#: Written only where they say something.
_OPTIONAL = ("lowered_dtypes", "storage_only_dtypes", "unsupported_aborts", "loses_writes")


@dataclass(frozen=True)
class Profile:
    """What one release of a backend registers, cannot hold, and gets wrong."""

    name: str
    backend: str = ""
    version: str = ""
    torch_version: str = ""
    source: str = ""
    estimate: bool = False
    kernels: _Ops = frozenset()
    autograd_kernels: _Ops = frozenset()
    fallback: bool = False
    unsupported_dtypes: _Dtypes = frozenset()
    max_rank: Count | None = None
    faults: Annotated[tuple[Fault, ...], _LIST] = ()
    slow: Annotated[tuple[Slow, ...], _LIST] = ()
    #: For each kernel that a probe reached: how many calls were right, failed and were wrong.
    probe: Mapping[str, tuple[int, ...]] = field(default_factory=dict, compare=False)
    #: The unsupported dtypes that float32 stands for on the device.
    lowered_dtypes: _Dtypes = frozenset()
    #: The unsupported dtypes that some adapters say they have. They hold such a tensor exactly,
    #: but compute with it in less precision.
    storage_only_dtypes: _Dtypes = frozenset()
    #: Whether a tensor that it cannot hold ends the process, where other backends raise.
    unsupported_aborts: bool = False
    #: Whether its views are partly copies, and its kernels may replace what they should write.
    loses_writes: bool = False

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = {"format": FORMAT}
        for key in _KEYS:
            value = getattr(self, key)
            if value or key not in _OPTIONAL:
                data[key] = sorted(value) if isinstance(value, frozenset) else value
        data["faults"] = [fault.to_dict() for fault in self.faults]
        if self.slow:
            data["slow"] = [rule.to_dict() for rule in self.slow]
        if self.probe:
            data["probe"] = [[op, *counts] for op, counts in sorted(self.probe.items())]
        return data

    @classmethod
    def from_dict(cls, data: Any) -> Profile:
        if not isinstance(data, Mapping) or data.get("kernels") is None:
            if isinstance(data, Mapping) and "ops" in data:
                raise InputError("this is a report, not a profile")
            raise InputError("not an opshim profile: it has no 'kernels'")
        _check_format(data, "profile")
        names = [data[key] for key in ("name", "backend") if data.get(key) is not None]
        names = names or ["profile"]
        plain = {**data, "name": names[0], "backend": names[-1], "probe": None}
        profile = parse(cls, plain, "the profile", faults=Fault.from_dict, slow=Slow.from_dict)
        rows = parse(_Probed, data, "the profile").probe
        return replace(profile, probe={row[0]: row[1:] for row in rows})

    def to_json(self) -> str:
        """One kernel or fault a line, so that two releases compare well in any diff tool."""
        entries = []
        for key, value in self.to_dict().items():
            text = json.dumps(value)
            if isinstance(value, list) and value:
                text = "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
            entries.append(f'  "{key}": {text}')
        return "{\n" + ",\n".join(entries) + "\n}\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomic(Path(path), self.to_json())


@dataclass
class _Probed:
    probe: Annotated[tuple[tuple[OpName, Count, Count, Count], ...], _PROBE] = ()


@cache
def shipped_profiles() -> tuple[str, ...]:
    """The names that `load_profile` knows."""
    return tuple(sorted(_shipped()))


def load_profile(name_or_path: str | os.PathLike[str]) -> Profile:
    """A shipped profile by its name, or any profile by its path."""
    if not isinstance(name_or_path, str | os.PathLike):
        raise InputError(f"a profile is a name or a path, not {type(name_or_path).__name__}")
    if isinstance(name_or_path, str) and name_or_path in shipped_profiles():
        return _shipped()[name_or_path]
    path = Path(name_or_path)
    if not os.path.exists(path):
        raise InputError(
            f"no profile {os.fspath(name_or_path)!r}: give a profile's path or one of "
            + ", ".join(shipped_profiles())
        )
    data = read_json(path, SIZE_LIMIT)
    try:
        return Profile.from_dict(data)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def load_faults(path: str | os.PathLike[str]) -> tuple[Fault, ...]:
    """The faults in a saved JSON report or a profile."""
    if isinstance(path, str) and path in shipped_profiles():
        return _shipped()[path].faults
    data = read_json(Path(path), SIZE_LIMIT)
    try:
        if isinstance(data, Mapping) and "kernels" in data:
            return Profile.from_dict(data).faults
        if not isinstance(data, Mapping) or not isinstance(data.get("ops"), list):
            raise InputError("neither an opshim report nor a profile")
        _check_format(data, "report")
        rules = data["faults"] if "faults" in data else _faults_of(data["ops"])
        bare = {"name": "", "faults": rules}
        return parse(Profile, bare, "the report", faults=Fault.from_dict).faults
    except InputError as error:
        raise InputError(f"{os.fspath(path)}: {error}") from None


@cache
def _shipped() -> dict[str, Profile]:
    found = {}
    for _, path in registry.files("profiles/*.json"):
        try:
            found[path.stem] = load_profile(path)
        except InputError as error:
            registry.leave_out("a backend's profile", error)
    return found


def _check_format(data: Mapping[str, Any], what: str) -> None:
    found = data.get("format")
    if type(found) is not int or found < 1:
        raise InputError(f"not an opshim {what}: it has no 'format' number")
    if found > FORMAT:
        raise InputError(
            f"the {what} has format {found}, and this opshim reads format {FORMAT}: upgrade opshim"
        )


def _faults_of(rows: list[Any]) -> list[dict[str, Any]]:
    """A report with only the fixed keys has no conditions, so each bad op is avoided wholly."""
    if not all(isinstance(row, Mapping) for row in rows):
        raise InputError("'ops' must be a list of objects")
    bad = [row for row in rows if row.get("status") in ("failed", "wrong")]
    return [{key: row.get(key) for key in ("op", "status", "reason")} for row in bad]
