"""A backend's table of ops, by family: what `opshim ops` prints."""

from collections import Counter
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

import torch

from opshim._torch.ops import all_op_names, lookup
from opshim.backends.profile import Fault
from opshim.report.document import Block, Cell, Column, Document, Heading, Line, Paragraph, Table
from opshim.report.output import Renderable
from opshim.report.text import count
from opshim.report.view import ROUTE_TONES, STATUS_TONES
from opshim.tools.ops.families import FAMILIES, family_of
from opshim.tools.ops.forecast import Forecast, OpForecast, needs_kernel

_COLUMNS = [Column("op", "code"), Column("status"), Column("route")]
_BUCKETS = ("native", "faulty", "decomposition", "opencl", "cpu", "none")


@dataclass
class Listing(Renderable):
    forecast: Forecast
    is_live: bool
    pattern: str = ""
    gaps_only: bool = False

    markdown_limit = None

    def __post_init__(self) -> None:
        self.families: dict[str, list[OpForecast]] = {}
        wanted = self.pattern.lower().replace("torch.ops.", "").replace("aten.", "aten::")
        for op in filter(None, map(lookup, sorted(all_op_names()))):
            name, family = op.name(), family_of(op)
            by_name = bool(wanted) and wanted not in FAMILIES
            if by_name:
                if not _matches(name.lower(), wanted):
                    continue
            elif wanted not in ("", family) or not (
                self.forecast.has(name) or (op.namespace == "aten" and needs_kernel(op))
            ):
                continue
            entry = self.forecast.of(op)
            # An op that not even the CPU can run belongs to some other device or layout.
            foreign = entry.status == "missing" and entry.route == "none" and not by_name
            is_gap = entry.status not in ("native", "composite")
            if not foreign and (is_gap or not self.gaps_only):
                self.families.setdefault(family, []).append(entry)
        self.families = dict(sorted(self.families.items()))
        self.entries = [entry for family in self.families.values() for entry in family]

    def to_dict(self) -> dict[str, Any]:
        profile = self.forecast.profile
        rows = [
            {
                "op": entry.op,
                "family": family,
                "status": entry.status,
                "route": entry.route or None,
                "kernel": entry.kernel,
                "faults": [fault.to_dict() for fault in entry.faults],
            }
            for family, entries in self.families.items()
            for entry in entries
        ]
        backend = {"name": profile.name, "version": profile.version, "emulated": not self.is_live}
        return {"backend": backend, "torch": str(torch.__version__), "ops": rows}

    def document(self) -> Document:
        profile = self.forecast.profile
        source = "live" if self.is_live else "estimated" if profile.estimate else "from its profile"
        title = f"opshim ops: {' '.join(filter(None, [profile.name, profile.version]))} ({source})"
        if not self.families:
            return Document(title, [Paragraph(self._nothing())])
        blocks: list[Block] = [Paragraph(self._verdict())]
        for family, entries in self.families.items():
            blocks += [Heading(family), Table(_COLUMNS, list(map(_line, entries)))]
        if not self.pattern:
            blocks += [
                Heading("By family: the backend's kernels, and the missing ones by route"),
                self._summary(),
            ]
        return Document(title, [*blocks, Paragraph(self._footnote(), "muted")])

    def _verdict(self) -> str:
        statuses = Counter(entry.status for entry in self.entries)
        statuses["with known faults"] = statuses.pop("failed", 0) + statuses.pop("wrong", 0)
        parts = ", ".join(f"{n:,} {status}" for status, n in statuses.most_common() if n)
        return f"{count(len(self.entries), 'op')}: {parts}."

    def _nothing(self) -> str:
        what = "gap" if self.gaps_only else "op"
        if not self.pattern:
            return "The backend has no gaps."
        bases = {name.partition("::")[2].partition(".")[0] for name in all_op_names()}
        typed = self.pattern.lower().rpartition("::")[2]
        near = [] if typed in bases else get_close_matches(typed, [*bases, *FAMILIES], 3)
        hint = f" Did you mean {' or '.join(near)}?" if near else ""
        return f"No {what} matches {self.pattern!r}.{hint}"

    def _summary(self) -> Table:
        used = set(map(_bucket, self.entries))
        titles = [title for title in _BUCKETS if title in used]
        lines = []
        for family, entries in [*self.families.items(), ("all", self.entries)]:
            tally = Counter(map(_bucket, entries))
            cells = (Cell(f"{tally[title]:,}", value=tally[title]) for title in titles)
            lines.append(Line([Cell(family), *cells]))
        return Table([Column("family"), *(Column(title, "number") for title in titles)], lines)

    def _footnote(self) -> str:
        text = (
            f"Routes are forecasts for torch {torch.__version__}; a dtype or a shape can change "
            "one. `opshim audit` shows those that your model takes."
        )
        if any(entry.status == "composite" for entry in self.entries):
            return f"A composite op is built from other ops, which may be gaps. {text}"
        if not self.pattern:
            return f"Composite ops and those of other devices are listed only by name. {text}"
        return text


def _matches(name: str, pattern: str) -> bool:
    if not set(pattern) & set("*?["):
        return pattern in name
    return fnmatchcase(name, pattern) or fnmatchcase(name.partition("::")[2], pattern)


def _describe(fault: Fault) -> str:
    return f"{fault.reason} (only if {fault.condition})" if fault.condition else fault.reason


def _bucket(entry: OpForecast) -> str:
    if entry.status == "missing":
        return entry.route
    return "faulty" if entry.faults else "native"


def _line(entry: OpForecast) -> Line:
    notes = [f"through {entry.kernel}"] if entry.kernel != entry.op else []
    notes += dict.fromkeys(map(_describe, entry.faults))
    note = "; ".join(filter(None, notes))
    cells = [
        Cell(entry.op),
        Cell(entry.status, STATUS_TONES.get(entry.status, "plain")),
        Cell(entry.route, ROUTE_TONES.get(entry.route, "plain")),
    ]
    return Line(cells, note, [Paragraph(note)] if note else [])
