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
from opshim.tools.explain.scanning import MOST_SIGHTINGS, Scan, Tally

LINES_TO_ADD = "import opshim\n\nwith opshim.patch():\n    ...  # the code that uses the device"

_BACKENDS = {"": "Unknown backend", UNNAMED: "A backend outside torch"}
_NOTHING = (
    "explain knows the messages of the backends: missing and failing kernels, memory, lost "
    "devices, installs and checkpoints."
)
_UNKNOWN = (
    "`opshim audit train.py` names the op in which a script stops, and serves it by another "
    "route if a kernel is at fault. If `opshim run --backend cpu train.py` fails too, the fault is "
    "the script's."
)
_BEYOND_OPSHIM = "opshim cannot cure this."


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
    #: As in a `Tally`.
    last: int = 0
    warned: bool = False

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

    @property
    def gaps(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.cause.name not in LOOKALIKES]

    @property
    def symptoms(self) -> list[Symptom]:
        """The most urgent first, and of several wordings of one failure only that."""
        tallies = self.scan.symptoms
        distinct: dict[tuple[str, str, str], Symptom] = {}
        for symptom in sorted(tallies, key=lambda symptom: _urgency(tallies[symptom])):
            distinct.setdefault((symptom.backend, symptom.meaning, symptom.fix), symptom)
        return list(distinct.values())

    @property
    def is_curable(self) -> bool:
        served = any(gap.cause.curable and gap.route != "none" for gap in self.gaps)
        return served or any(symptom.cure == "patch" for symptom in self.symptoms)

    @property
    def unknown_error(self) -> str | None:
        """The type of the log's last exception, if nothing that was found belongs to it."""
        if self.scan.raised is None:
            return None
        name, position = self.scan.raised
        found: list[Tally | Finding] = [*self.scan.symptoms.values(), *self.findings]
        known = any(each.last >= position and not each.warned for each in found)
        return None if known else name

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
                "cure": symptom.cure,
                "warning": self.scan.symptoms[symptom].warned,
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
            "unknown_error": self.unknown_error,
            "complete": not self.scan.overflowed,
        }

    def document(self) -> Document:
        found = bool(self.findings or self.symptoms)
        blocks: list[Block] = [Paragraph(self._verdict(), "warn" if found else "plain")]
        if not found:
            blocks.append(Paragraph(f"{_NOTHING} {_UNKNOWN}"))
        elif self.unknown_error:
            text = f"The last error is not one that explain knows ({self.unknown_error}), and what "
            blocks.append(Paragraph(f"{text}follows may not be its cause. {_UNKNOWN}"))
        if self.scan.overflowed:
            blocks.append(Paragraph(f"Messages after the first {MOST_SIGHTINGS:,} are left out."))
        groups: dict[tuple[str, Cause], list[Finding]] = {}
        for finding in self.findings:
            groups.setdefault((finding.backend, finding.cause), []).append(finding)
        sections = [(min(map(_urgency, group)), _section(group)) for group in groups.values()]
        sections += [(_urgency(self.scan.symptoms[s]), self._section(s)) for s in self.symptoms]
        for _, section in sorted(sections, key=lambda pair: pair[0]):
            blocks += section
        return Document("opshim explain", blocks + self._cure())

    def _section(self, symptom: Symptom) -> list[Block]:
        source = f"{symptom.backend}: " if symptom.backend else ""
        note = " (only a warning here)" if self.scan.symptoms[symptom].warned else ""
        fix = f"{_BEYOND_OPSHIM} {symptom.fix}" if symptom.cure == "none" else symptom.fix
        heading = Heading(f'{source}"{symptom.words}"{note}')
        return [heading, Paragraph(self._meaning(symptom)), Paragraph(fix)]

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
        tallies = self.scan.symptoms
        is_beyond = any(s.cure == "none" and not tallies[s].warned for s in self.symptoms)
        blocks: list[Block] = [Heading("For the other messages" if is_beyond else "What to do")]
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


def _urgency(found: Tally | Finding) -> tuple[bool, int]:
    """Errors before warnings, and the latest first: a log ends with what stopped the program."""
    return found.warned, -found.last


def _section(findings: list[Finding]) -> list[Block]:
    """The ops of one backend that share a cause."""
    backend, cause = findings[0].backend, findings[0].cause
    source = "Not a gap" if cause.name in LOOKALIKES else _BACKENDS.get(backend, backend)
    blocks: list[Block] = [Heading(f"{source}: {cause.title}"), Paragraph(cause.meaning)]
    blocks.append(_table(findings))
    routes = {finding.route: finding.route_summary for finding in findings if finding.route}
    return [*blocks, Facts(list(routes.items()))] if routes and cause.curable else blocks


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
