"""What changed between two runs of a model, as after an upgrade of torch or of the backend."""

from dataclasses import dataclass
from typing import Any

from opshim.report import Report, percent, view
from opshim.report.document import Block, Cell, Column, Document, Heading, Line, Paragraph, Table
from opshim.report.output import Renderable
from opshim.report.text import clip, count

#: For each op, the status and route of each way in which it was served.
_Ways = dict[str, list[tuple[str, str]]]


def _ways(report: Report) -> _Ways:
    ways: _Ways = {}
    for row in sorted(report.ops, key=lambda row: row.key):
        ways.setdefault(row.op, []).append((row.status, row.route))
    return ways


@dataclass
class ReportDiff(Renderable):
    old: Report
    new: Report

    def __post_init__(self) -> None:
        self._old, self._new = old, new = _ways(self.old), _ways(self.new)
        self.added = sorted(new.keys() - old.keys())
        self.removed = sorted(old.keys() - new.keys())
        self.changed = sorted(op for op in old.keys() & new.keys() if old[op] != new[op])
        before, after = ({row.op for row in report.gaps} for report in (self.old, self.new))
        self.gaps_opened, self.gaps_closed = sorted(after - before), sorted(before - after)

    def to_dict(self) -> dict[str, Any]:
        def ways(table: _Ways, op: str) -> list[dict[str, str]]:
            return [{"status": status, "route": route} for status, route in table.get(op, ())]

        def rows(ops: list[str]) -> list[dict[str, Any]]:
            return [
                {"op": op, "old": ways(self._old, op), "new": ways(self._new, op)} for op in ops
            ]

        def side(report: Report) -> dict[str, Any]:
            data = report.to_dict()
            return {key: data[key] for key in ("backend", "environment", "summary")}

        return {
            "kind": "reports",
            "old": side(self.old),
            "new": side(self.new),
            "added": rows(self.added),
            "removed": rows(self.removed),
            "changed": rows(self.changed),
            "gaps_opened": self.gaps_opened,
            "gaps_closed": self.gaps_closed,
        }

    def document(self) -> Document:
        blocks: list[Block] = [self._verdict(), *self._caveats(), self._sides()]
        sections = [
            ("Ops added", self.added, {"now": self._new}),
            ("Ops served differently", self.changed, {"before": self._old, "now": self._new}),
            ("Ops no longer called", self.removed, {"before": self._old}),
        ]
        for title, ops, sides in sections:
            columns = [Column("op", "code"), *map(Column, sides)]
            lines = [Line([Cell(op), *(_cell(side[op]) for side in sides.values())]) for op in ops]
            blocks += [Heading(title), Table(columns, lines)] if ops else []
        return Document("opshim diff: two reports", blocks)

    def _verdict(self) -> Paragraph:
        if not (self.added or self.removed or self.changed):
            return Paragraph("No differences: both runs served the same ops the same way.", "good")
        return Paragraph(
            f"{count(len(self.added), 'op')} added, {len(self.removed):,} no longer called, "
            f"{len(self.changed):,} served differently; "
            f"{count(len(self.gaps_opened), 'gap')} opened, {len(self.gaps_closed):,} closed.",
            "warn" if self.gaps_opened else "good",
        )

    def _caveats(self) -> list[Block]:
        blocks: list[Block] = []
        for name, report in (("old", self.old), ("new", self.new)):
            if not report.traced:
                blocks.append(Paragraph(f"The {name} run was not traced: it lists only its gaps."))
            if report.error:
                blocks.append(Paragraph(f"The {name} run was stopped by an error: it is partial."))
        return blocks

    def _sides(self) -> Table:
        def facts(report: Report) -> dict[str, str]:
            versions = {key: str(value) for key, value in report.environment.items()}
            return versions | {
                "backend": report.backend_label,
                "runs?": view.verdict(report)[0].text,
            }

        old, new = facts(self.old), facts(self.new)
        keys = ["backend", "torch", *(key for key in old | new if old.get(key) != new.get(key))]
        rows = {key: (old.get(key, ""), new.get(key, "")) for key in keys if key in old | new}
        rows["native"] = percent(self.old.native_share), percent(self.new.native_share)
        rows["on the device"] = percent(self.old.on_device_share), percent(self.new.on_device_share)
        lines = [
            Line([Cell(key), *(Cell(clip(v, 36)) for v in pair)]) for key, pair in rows.items()
        ]
        return Table([Column(""), Column("before"), Column("now")], lines)


def _cell(ways: list[tuple[str, str]]) -> Cell:
    words = (route if status == "native" else f"{status}: {route}" for status, route in ways)
    worst = max((route for _, route in ways), key=list(view.ROUTE_TONES).index)
    return Cell(", ".join(words), view.ROUTE_TONES[worst])
