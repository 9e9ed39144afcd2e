"""Several reports side by side: one model on several backends."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from opshim._base.errors import InputError
from opshim._base.files import StrPath, read_json
from opshim.report import advice, schema, view
from opshim.report.data import Report
from opshim.report.document import Block, Cell, Column, Document, Heading, Line, Paragraph, Table
from opshim.report.output import Renderable
from opshim.report.text import clip, count, percent

_SHORT = {"decomposition": "dec", "opencl": "cl", "custom": "own", "native": ".", "none": "NONE"}


@dataclass
class Comparison(Renderable):
    reports: list[Report]

    @property
    def labels(self) -> list[str]:
        """Each backend's name; with its version too where two share a name."""
        names = [str(report.backend.get("name")) for report in self.reports]
        return [
            clip(name if names.count(name) == 1 else report.backend_label, 60)
            for name, report in zip(names, self.reports, strict=True)
        ]

    def to_dict(self) -> dict[str, Any]:
        return {"format": schema.FORMAT, "reports": [report.to_dict() for report in self.reports]}

    def document(self) -> Document:
        blocks: list[Block] = [self._verdicts(), *self._matrix()]
        pairs = zip(self.labels, self.reports, strict=True)
        notes: dict[str, list[str]] = {}
        for label, report in pairs:
            for note in view.remarks(report):
                notes.setdefault(clip(note, 1000), []).append(label)
        for note, labels in notes.items():
            everyone = len(labels) == len(self.reports)
            blocks.append(Paragraph(note if everyone else f"{', '.join(labels)}: {note}"))
        for facts in dict.fromkeys(view.environment_facts(r, device=False) for r in self.reports):
            blocks += [Paragraph(facts, "muted")] if facts else []
        if self.reports:
            blocks += advice.next_step(max(self.reports, key=_promise))
        return Document(f"opshim report: {count(len(self.reports), 'backend')}", blocks)

    def published(self, format: str) -> Document:
        return Comparison([replace(report, arguments=[]) for report in self.reports]).document()

    def _verdicts(self) -> Table:
        columns = [Column("backend"), Column("run"), Column("runs?")]
        columns += [Column(title, "number") for title in ("native", "on device", "gaps", "on CPU")]
        lines = []
        for label, report in zip(self.labels, self.reports, strict=True):
            word, sentence = view.verdict(report)
            gaps, on_cpu = len(report.gaps), len(report.through_cpu_ops)
            shares = report.native_share, report.on_device_share
            cells = [Cell(label), Cell("emulated" if report.backend.get("emulated") else "live")]
            cells += [word, *(Cell(percent(share), value=share) for share in shares)]
            cells += [Cell(f"{number:,}", value=number) for number in (gaps, on_cpu)]
            problem = clip(report.error or sentence, 400) if word.tone == "bad" else ""
            if report.stopped_in and report.stopped_in not in problem:
                problem = f"In {clip(report.stopped_in, 200)}: {problem}"
            lines.append(Line(cells, problem, [Paragraph(problem)] if problem else []))
        return Table(columns, lines)

    def _matrix(self) -> list[Block]:
        spread = Counter(op for report in self.reports for op in {row.op for row in report.gaps})
        if not spread:
            return []
        routes = [_routes(report) for report in self.reports]
        columns = [Column("op", "code")]
        columns += [Column(label, short=f"#{n}") for n, label in enumerate(self.labels, 1)]
        lines = [
            Line([Cell(op), *(known.get(op, Cell("")) for known in routes)])
            for op in sorted(spread, key=lambda op: (-spread[op], op))
        ]
        key = "An empty cell: the run did not meet the op under that name."
        return [Heading("The route of each gap"), Table(columns, lines), Paragraph(key, "muted")]


def _promise(report: Report) -> tuple[bool, float, float]:
    """How good a choice the backend is for this model."""
    runs = not (report.error or report.unserved)
    return runs, report.on_device_share or 0, report.native_share or 0


def _routes(report: Report) -> dict[str, Cell]:
    """Each op's worst route."""
    pairs = [(row.op, row.route if report.is_gap(row) else "native") for row in report.ops]
    worst = dict(sorted(pairs, key=lambda pair: schema.ROUTES.index(pair[1])))
    return {
        op: Cell(route, view.ROUTE_TONES[route], short=_SHORT.get(route, ""))
        for op, route in worst.items()
    }


def load_reports(path: StrPath) -> list[Report]:
    """The report in a file, or each of those in a saved comparison."""
    data = read_json(path, schema.SIZE_LIMIT)
    if schema.kind_of(data) != "comparison" or "ops" in data:
        return [Report.from_dict(data, str(path))]
    schema.check_format(data, str(path))
    if not isinstance(data["reports"], list) or not data["reports"]:
        raise InputError(f"{path} is damaged: reports is not a list of reports")
    return [
        Report.from_dict(item, f"{path}: reports[{n}]") for n, item in enumerate(data["reports"])
    ]
