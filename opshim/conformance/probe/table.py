"""The conformance table: which of a backend's kernels agree with the CPU. Imports no torch."""

from typing import Any

from opshim.backends.profile import Fault, Profile
from opshim.report.document import (
    Block,
    Cell,
    Column,
    Document,
    Facts,
    Fold,
    Line,
    Names,
    Paragraph,
    Table,
)
from opshim.report.output import Renderable
from opshim.report.text import count

_COLUMNS = [
    Column("Kernel", "code"),
    Column("Status"),
    Column("Bad calls", "number", short="Bad"),
    Column("When", below=True),
    Column("Evidence", below=True),
]


class Conformance(Renderable):
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self._agreeing = sorted(op for op, (_, *bad) in profile.probe.items() if not any(bad))
        self._unreached = sorted(profile.kernels - profile.probe.keys())

    def _counts(self, fault: Fault) -> tuple[int, ...]:
        return self.profile.probe.get(fault.op.removesuffix(".default"), ())

    def document(self) -> Document:
        profile = self.profile
        facts = [
            ("Backend", f"{profile.backend} {profile.version}"),
            ("torch", profile.torch_version),
        ]
        blocks: list[Block] = [self._verdict(), Facts([*facts, ("Source", profile.source)])]
        if profile.faults:
            # What the probe saw comes first, and of that the silent errors, which no user reports.
            faults = sorted(profile.faults, key=lambda f: (f.status != "wrong", not f.aborts, f.op))
            faults.sort(key=lambda fault: not self._counts(fault))
            blocks.append(Table(_COLUMNS, [self._line(fault) for fault in faults]))
        if profile.probe:
            for names, what in ((self._agreeing, "agreed"), (self._unreached, "never reached")):
                if names:
                    blocks.append(Fold(f"{count(len(names), 'kernel')} {what}", [Names(names)]))
        return Document(f"Conformance of {profile.name}", blocks)

    def _verdict(self) -> Paragraph:
        probe, rules = self.profile.probe, count(len(self.profile.faults), "known fault")
        if not probe:
            return Paragraph(f"Not probed; {rules}. `opshim snapshot --probe` probes it.", "warn")
        calls = sum(map(sum, probe.values()))
        return Paragraph(
            f"{len(self._agreeing)} of {count(len(probe), 'probed kernel')} agreed with the CPU "
            f"on every call ({count(calls, 'call')} in all); {rules}.",
            "warn" if self.profile.faults else "good",
        )

    def _line(self, fault: Fault) -> Line:
        counts = self._counts(fault)
        bad = sum(counts[1:])
        cells = [
            Cell(fault.op.removesuffix(".default")),
            Cell("aborts" if fault.aborts else fault.status, "bad"),
            Cell(f"{bad}/{sum(counts)}" if counts else "", value=bad),
            Cell(fault.condition or "always"),
            Cell(f"{fault.evidence}: {fault.reason} {fault.source}".rstrip()),
        ]
        return Line(cells)

    def to_dict(self) -> dict[str, Any]:
        profile = self.profile
        return {
            "format": 1,
            "backend": {"name": profile.backend, "version": profile.version},
            "kernels": [
                {"op": op, "right": right, "failed": failed, "wrong": wrong}
                for op, (right, failed, wrong) in sorted(profile.probe.items())
            ],
            "unreached": self._unreached,
            "faults": [fault.to_dict() for fault in profile.faults],
        }
