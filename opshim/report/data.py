"""The report: a run that can be shown, saved, loaded and merged."""

import copy
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any

from opshim._base.errors import InputError
from opshim._base.files import StrPath, read_json
from opshim.report import schema
from opshim.report.document import Document
from opshim.report.output import Renderable
from opshim.report.run import Row, Run, distinct
from opshim.report.text import count
from opshim.report.view import describe


class Report(Run, Renderable):
    """Every op that a run called on its device, and how each was served."""

    markdown_limit = 20_000

    def document(self) -> Document:
        return describe(self)

    def published(self, format: str) -> Document:
        return describe(replace(self, arguments=[]), format)

    def to_dict(self) -> dict[str, Any]:
        told = {"stopped_in": self.stopped_in, "command": [*self.command], "tracker": self.tracker}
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
            **{key: value for key, value in told.items() if value},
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
            labels = ", ".join(distinct(part.backend_label for part in parts))
            raise InputError(f"cannot merge the reports of different backends: {labels}")
        parts = copy.deepcopy(parts)
        if len(parts) == 1:
            return parts[0]
        rows: dict[tuple[str, str, str], Row] = {}
        for row in (row for part in parts for row in part.ops):
            if rows.setdefault(row.key, row) is not row:
                rows[row.key]._absorb(row)
        notes = distinct(note for part in parts for note in part.notes)
        return Report(
            backend=_joined([part.backend for part in parts]),
            ops=list(rows.values()),
            environment=_joined([part.environment for part in parts]),
            faults=distinct(fault for part in parts for fault in part.faults),
            notes=[*notes, f"Merged from {len(parts)} reports: calls, times and bytes are sums."],
            traced=all(part.traced for part in parts),
            verified=schema.least_verified([part.verified for part in parts]),
            seconds=sum(part.seconds for part in parts),
            error="\n".join(distinct(part.error for part in parts if part.error)) or None,
            stopped_in=next((part.stopped_in for part in parts if part.stopped_in), ""),
            command=next((part.command for part in parts if part.command), []),
            tracker=next((part.tracker for part in parts if part.tracker), ""),
            extra={key: value for part in reversed(parts) for key, value in part.extra.items()},
        )

    def __repr__(self) -> str:
        ops, gaps = count(len(self.op_names), "op"), count(len(self.gaps), "gap")
        return f"<Report on {self.backend_label}: {ops}, {gaps}>"


def _split(cls: type, data: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keys that are fields of `cls`, without the nulls, and the other keys."""
    names = {part.name for part in fields(cls)} - {"extra", "arguments"}
    known = {key: value for key, value in data.items() if key in names and value is not None}
    return known, {key: value for key, value in data.items() if key not in names}


def _joined(tables: list[dict[str, Any]]) -> dict[str, Any]:
    """Where machines differ, as in their GPU or torch version, name every value."""
    result = {}
    for key in distinct(key for table in tables for key in table):
        values = distinct(table[key] for table in tables if key in table)
        texts = [value for value in values if value and isinstance(value, str)]
        result[key] = "; ".join(texts) if texts else values[0]
    return result
