"""The report: one row for each op, status and route."""

import copy
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from opshim._base.errors import InputError
from opshim._base.files import StrPath, read_json
from opshim.report import schema
from opshim.report.document import Document
from opshim.report.output import Renderable
from opshim.report.text import count

# Merging the reports of many ranks must not make a row grow without bound.
_MOST_EXAMPLES = 20


@dataclass
class Row:
    op: str
    status: str
    route: str
    calls: int
    phases: list[str] = field(default_factory=list)
    via: list[str] = field(default_factory=list)
    seconds: float = 0.0
    bytes_copied: int = 0
    modules: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    signatures: list[str] = field(default_factory=list)
    reason: str = ""
    reproduction: str = ""
    extra: dict[str, Any] = field(default_factory=dict)  # keys that this release does not know

    @property
    def key(self) -> tuple[str, str, str]:
        return self.op, self.status, self.route

    @property
    def is_for_speed(self) -> bool:
        """Whether the backend could have served it, and opshim's kernels did as they are faster."""
        return self.reason == schema.FOR_SPEED and self.route in ("opencl", "decomposition")

    def to_dict(self) -> dict[str, Any]:
        data = asdict(self)
        extra = data.pop("extra")
        return data | extra

    def _absorb(self, other: "Row") -> None:
        self.calls += other.calls
        self.seconds += other.seconds
        self.bytes_copied += other.bytes_copied
        self.phases = [phase for phase in schema.PHASES if phase in self.phases + other.phases]
        self.via = _distinct(self.via + other.via)
        for name in ("modules", "lines", "signatures"):
            mine = getattr(self, name)
            most = max(len(mine), _MOST_EXAMPLES)
            setattr(self, name, _distinct(mine + getattr(other, name))[:most])
        self.reason = self.reason or other.reason
        self.reproduction = self.reproduction or other.reproduction
        self.extra = other.extra | self.extra


@dataclass(repr=False)
class Report(Renderable):
    """Every op that a run called on its device, and how each was served."""

    backend: dict[str, Any]
    ops: list[Row] = field(default_factory=list)
    environment: dict[str, Any] = field(default_factory=dict)
    faults: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    traced: bool = True
    seconds: float = 0.0
    error: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)  # keys that this release does not know
    #: The `verify=` that held throughout the run. None if a saved report does not say.
    verified: bool | str | None = None

    def is_gap(self, row: Row) -> bool:
        """Whether a row was not the backend's own to serve, or was forced away from it."""
        own = ("native", "opencl") if self.backend.get("name") == "opencl" else ("native",)
        return row.status != "native" or not (row.route in own or row.is_for_speed)

    @property
    def gaps(self) -> list[Row]:
        """The rows that the backend did not serve: unserved ones first, then the costliest."""
        return sorted(
            filter(self.is_gap, self.ops),
            key=lambda r: (r.route != "none", -r.seconds, -r.bytes_copied, -r.calls, r.key),
        )

    @property
    def unserved(self) -> list[Row]:
        return [row for row in self.gaps if row.route == "none"]

    @property
    def op_names(self) -> set[str]:
        return {row.op for row in self.ops}

    @property
    def native_ops(self) -> set[str]:
        """The ops whose every call the backend served, or gave up only for speed."""
        return self.op_names - {row.op for row in self.ops if self.is_gap(row)}

    @property
    def on_device_ops(self) -> set[str]:
        """The ops that were always served, and never by a copy to the CPU."""
        left = (row for row in self.ops if row.route in ("cpu", "none") or self._copied(row))
        return self.op_names - {row.op for row in left}

    def _copied(self, row: Row) -> bool:
        return row.bytes_copied > 0 and self.is_gap(row)

    def _share(self, ops: set[str]) -> float | None:
        return len(ops) / len(self.op_names) if self.traced and self.ops else None

    @property
    def native_share(self) -> float | None:
        """The fraction of distinct ops that ran natively. None for an untraced or empty run."""
        return self._share(self.native_ops)

    @property
    def on_device_share(self) -> float | None:
        """The fraction of distinct ops that stayed on the device. None as for `native_share`."""
        return self._share(self.on_device_ops)

    @property
    def backend_identity(self) -> tuple[object, ...]:
        """Reports that agree in this can be merged."""
        backend = self.backend
        return backend.get("name"), bool(backend.get("emulated")), backend.get("version") or None

    @property
    def backend_label(self) -> str:
        """Such as `directml 0.2.5 (emulated)`."""
        name, emulated, version = self.backend_identity
        parts = (name or "no backend", version, emulated and "(emulated)")
        return " ".join(str(part) for part in parts if part)

    def document(self) -> Document:
        from opshim.report.view import describe

        return describe(self)

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": schema.FORMAT,
            "backend": dict(self.backend),
            "environment": dict(self.environment),
            "summary": {
                "native_share": self.native_share,
                "on_device_share": self.on_device_share,
                "gaps": len(self.gaps),
                "unserved": len(self.unserved),
            },
            "traced": self.traced,
            "verified": self.verified,
            "seconds": self.seconds,
            "error": self.error,
            "notes": list(self.notes),
            "ops": [row.to_dict() for row in self.ops],
            "faults": copy.deepcopy(self.faults),
        } | copy.deepcopy(self.extra)

    @classmethod
    def from_dict(cls, data: Any, source: str = "the report") -> "Report":
        """Check and read a saved report. `source` names it in errors."""
        schema.check_report(data, source)
        known, extra = _split(cls, copy.deepcopy(data))
        for derived in ("format", "summary"):
            extra.pop(derived, None)
        rows = (_split(Row, row) for row in known.pop("ops"))
        return cls(**known, ops=[Row(**row, extra=rest) for row, rest in rows], extra=extra)

    @classmethod
    def load(cls, path: StrPath) -> "Report":
        return cls.from_dict(read_json(path, schema.SIZE_LIMIT), str(path))

    @staticmethod
    def merge(*reports: "Report | Iterable[Report]") -> "Report":
        """The sum of several runs on one backend, such as the ranks of a distributed job."""
        parts = [r for item in reports for r in ([item] if isinstance(item, Report) else item)]
        if not parts:
            raise InputError("there are no reports to merge")
        if len({part.backend_identity for part in parts}) > 1:
            labels = ", ".join(_distinct(part.backend_label for part in parts))
            raise InputError(f"cannot merge the reports of different backends: {labels}")
        parts = copy.deepcopy(parts)
        if len(parts) == 1:
            return parts[0]
        rows: dict[tuple[str, str, str], Row] = {}
        for row in (row for part in parts for row in part.ops):
            if rows.setdefault(row.key, row) is not row:
                rows[row.key]._absorb(row)
        notes = _distinct(note for part in parts for note in part.notes)
        return Report(
            backend=_joined([part.backend for part in parts]),
            ops=list(rows.values()),
            environment=_joined([part.environment for part in parts]),
            faults=_distinct(fault for part in parts for fault in part.faults),
            notes=[*notes, f"Merged from {len(parts)} reports: calls, times and bytes are sums."],
            traced=all(part.traced for part in parts),
            verified=schema.least_verified([part.verified for part in parts]),
            seconds=sum(part.seconds for part in parts),
            error="\n".join(_distinct(part.error for part in parts if part.error)) or None,
            extra={key: value for part in reversed(parts) for key, value in part.extra.items()},
        )

    def __repr__(self) -> str:
        ops, gaps = count(len(self.op_names), "op"), count(len(self.gaps), "gap")
        return f"<Report on {self.backend_label}: {ops}, {gaps}>"


def _split(cls: type, data: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keys that are fields of `cls`, without the nulls, and the other keys."""
    names = {part.name for part in fields(cls)} - {"extra"}
    known = {key: value for key, value in data.items() if key in names and value is not None}
    return known, {key: value for key, value in data.items() if key not in names}


def _distinct(items: Iterable[Any]) -> list[Any]:
    # By repr, because faults are dicts, which cannot be hashed.
    return list({repr(item): item for item in items}.values())


def _joined(tables: list[dict[str, Any]]) -> dict[str, Any]:
    """Where machines differ, as in their GPU or torch version, name every value."""
    result = {}
    for key in _distinct(key for table in tables for key in table):
        values = _distinct(table[key] for table in tables if key in table)
        texts = [value for value in values if value and isinstance(value, str)]
        result[key] = "; ".join(texts) if texts else values[0]
    return result
