"""What `opshim explain` found, and how it reads. Imports no torch."""

from dataclasses import dataclass, field
from typing import Any

from opshim.report.document import (
    Block,
    Cell,
    Code,
    Column,
    Document,
    Facts,
    Heading,
    Line,
    Paragraph,
    Table,
)
from opshim.report.output import Renderable
from opshim.report.text import count, some
from opshim.report.view import ROUTE_TONES
from opshim.tools.explain.causes import LOOKALIKES, UNNAMED, Cause
from opshim.tools.explain.messages import Symptom
from opshim.tools.explain.scanning import MOST_SIGHTINGS, Scan

LINES_TO_ADD = "import opshim\n\nwith opshim.patch():\n    ...  # the code that uses the device"

_BACKENDS = {"": "Unknown backend", UNNAMED: "A backend outside torch"}
_NOTHING = (
    'explain knows the errors and warnings of missing kernels, such as "Could not run '
    "'aten::...'\". If a script fails in some other way, `opshim audit train.py` runs it and names "
    "its gaps."
)


@dataclass
class Finding:
    op: str
    backend: str
    cause: Cause
    count: int
    written: str
    nearest: str | None = None
    #: None if this torch does not have the op.
    route: str | None = None
    route_summary: str = "opshim has no way to serve it"
    #: For `_copy_from_and_resize`: the op whose fallback needed it.
    broke_on: str | None = None
    package: str = ""
    #: The backend's newest release that opshim has a profile of, and whether that has the kernel.
    newest: str | None = None
    fixed_in_newest: bool | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def remarks(self) -> list[str]:
        remarks = [f"Written as {self.written}."] if self.written != self.op else []
        remarks += [f"The fallback broke on {self.broke_on}."] if self.broke_on else []
        return remarks + self.notes + ([f"Did you mean {self.nearest}?"] if self.nearest else [])

    def to_dict(self) -> dict[str, Any]:
        return {
            "op": self.op,
            "backend": self.backend or None,
            "cause": self.cause.name,
            "meaning": self.cause.meaning,
            "count": self.count,
            "route": self.route,
            "newest": self.newest,
            "fixed_in_newest": self.fixed_in_newest,
            "written": self.written,
            "nearest": self.nearest,
            "broke_on": self.broke_on,
            "notes": self.remarks,
        }


@dataclass
class Explanation(Renderable):
    scan: Scan
    findings: list[Finding]
    backend: str = ""

    def __post_init__(self) -> None:
        seen = self.scan.symptoms
        self.symptoms = sorted(seen, key=lambda symptom: seen[symptom].position)
        self.gaps = [finding for finding in self.findings if finding.cause.name not in LOOKALIKES]
        served = any(gap.cause.curable and gap.route != "none" for gap in self.gaps)
        self.is_curable = served or any(symptom.backend for symptom in self.symptoms)

    def _meaning(self, symptom: Symptom) -> str:
        seen = {self.backend, *self.scan.backends, *(finding.backend for finding in self.findings)}
        if symptom.generic and symptom.backend not in seen:
            return f"Other software says this too. If you use {symptom.backend}: {symptom.meaning}"
        return symptom.meaning

    def to_dict(self) -> dict[str, Any]:
        symptoms = [
            {
                "text": symptom.words,
                "backend": symptom.backend or None,
                "meaning": self._meaning(symptom),
                "fix": symptom.fix,
                "count": self.scan.symptoms[symptom].count,
            }
            for symptom in self.symptoms
        ]
        return {
            "summary": self._verdict(),
            "ops": [gap.to_dict() for gap in self.gaps],
            "symptoms": symptoms,
            "not_gaps": [f.to_dict() for f in self.findings if f.cause.name in LOOKALIKES],
            "lines_to_add": LINES_TO_ADD if self.is_curable else None,
            "complete": not self.scan.overflowed,
        }

    def document(self) -> Document:
        found = bool(self.findings or self.symptoms)
        blocks: list[Block] = [Paragraph(self._verdict(), "warn" if found else "plain")]
        if not found:
            blocks.append(Paragraph(_NOTHING))
        if self.scan.overflowed:
            blocks.append(Paragraph(f"Messages after the first {MOST_SIGHTINGS:,} are left out."))
        groups: dict[tuple[str, Cause], list[Finding]] = {}
        for finding in self.findings:
            groups.setdefault((finding.backend, finding.cause), []).append(finding)
        for (backend, cause), findings in groups.items():
            source = "Not a gap" if cause.name in LOOKALIKES else _BACKENDS.get(backend, backend)
            blocks += [Heading(f"{source}: {cause.title}"), Paragraph(cause.meaning)]
            blocks.append(_table(findings))
        curable = [gap for gap in self.gaps if gap.cause.curable]
        if key := {gap.route: gap.route_summary for gap in curable if gap.route}:
            blocks.append(Facts(list(key.items())))
        for symptom in self.symptoms:
            source = f"{symptom.backend}: " if symptom.backend else ""
            blocks += [Heading(f'{source}"{symptom.words}"'), Paragraph(self._meaning(symptom))]
            blocks.append(Paragraph(symptom.fix))
        return Document("opshim explain", blocks + self._cure())

    def _verdict(self) -> str:
        parts = [count(len(self.gaps), "gap")] if self.gaps else []
        if self.symptoms:
            parts.append(f"{count(len(self.symptoms), 'failure')} without an op's name")
        if lookalikes := len(self.findings) - len(self.gaps):
            parts.append(f"{count(lookalikes, 'message')} that no backend is to blame for")
        return f"Found {', '.join(parts)}." if parts else "Found no backend error in this text."

    def _cure(self) -> list[Block]:
        if not self.is_curable:
            return []
        blocks: list[Block] = [Heading("What to do")]
        upgrades: dict[tuple[str, str | None], list[str]] = {}
        for gap in self.gaps:
            if gap.fixed_in_newest:
                upgrades.setdefault((gap.package, gap.newest), []).append(gap.op)
        for (package, version), ops in upgrades.items():
            text = f"{package} {version} has {some(ops, 3)}. If yours is older, upgrade it."
            blocks.append(Paragraph(text))
        blocks.append(Paragraph("Put your code under patch(), which fills the gaps as it runs:"))
        blocks.append(Code(LINES_TO_ADD, "python"))
        blocks.append(
            Paragraph(
                "Or leave the script as it is: `opshim run train.py`. To see all of its gaps at "
                "once: `opshim audit train.py`."
            )
        )
        if any(gap.backend in _BACKENDS for gap in self.gaps):
            text = "The log does not name its backend. Give --backend NAME for a closer answer."
            blocks.append(Paragraph(text, "muted"))
        return blocks


def _table(findings: list[Finding]) -> Table:
    first = findings[0]
    has_route = first.cause.name not in LOOKALIKES
    columns = [Column("op", "code"), Column("seen", "number")]
    columns += [Column("expected route", short="route")] if has_route else []
    columns += [Column("newest release", below=True)] if first.newest else []
    lines = []
    for finding in findings:
        cells = [Cell(finding.op), Cell(f"{finding.count:,}", value=finding.count)]
        if has_route:
            route = finding.route or "unknown"
            cells.append(Cell(route, ROUTE_TONES.get(route, "plain")))
        if first.newest:
            release = f"{first.newest.partition('.dev')[0]} "
            has = finding.fixed_in_newest
            cells.append(
                Cell(release + ("has it" if has else "lacks it"), "good" if has else "plain")
            )
        note = " ".join(finding.remarks)
        lines.append(Line(cells, note, [Paragraph(note)] if note else []))
    return Table(columns, lines)
