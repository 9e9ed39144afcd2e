"""What a backend's release gained and lost."""

from dataclasses import dataclass
from typing import Any

from opshim.backends.profile import Fault, Profile
from opshim.report.document import (
    Block,
    Cell,
    Column,
    Document,
    Facts,
    Heading,
    Line,
    Names,
    Paragraph,
    Table,
)
from opshim.report.output import Renderable
from opshim.report.text import count

_PROPERTIES = {
    "fallback": "Falls back to the CPU",
    "max_rank": "Most dimensions",
    "unsupported_dtypes": "Unsupported dtypes",
    "autograd_kernels": "Kernels on the Autograd key",
}
_FAULT_COLUMNS = [Column("op", "code"), Column("status"), Column("when", below=True)]


@dataclass
class ProfileDiff(Renderable):
    old: Profile
    new: Profile

    def __post_init__(self) -> None:
        self.gained = sorted(_kernels(self.new) - _kernels(self.old))
        self.lost = sorted(_kernels(self.old) - _kernels(self.new))
        old, new = self.old.to_dict(), self.new.to_dict()
        self.properties = {key: (old[key], new[key]) for key in _PROPERTIES if old[key] != new[key]}

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": "profiles",
            "old": {"name": self.old.name, "version": self.old.version},
            "new": {"name": self.new.name, "version": self.new.version},
            "gained": self.gained,
            "lost": self.lost,
            "faults_added": [fault.to_dict() for fault in _only_in(self.new, self.old)],
            "faults_removed": [fault.to_dict() for fault in _only_in(self.old, self.new)],
            "changed": {key: {"old": a, "new": b} for key, (a, b) in self.properties.items()},
        }

    def document(self) -> Document:
        added, removed = _only_in(self.new, self.old), _only_in(self.old, self.new)
        parts = [f"{count(len(self.gained), 'kernel')} gained, {len(self.lost):,} lost"]
        if added or removed:
            parts.append(f"{count(len(added), 'known fault')} added, {len(removed):,} removed")
        same = not (self.gained or self.lost or added or removed or self.properties)
        verdict = "No differences." if same else f"{'; '.join(parts)}."
        blocks: list[Block] = [
            Paragraph(verdict, "warn" if self.lost or added else "good"),
            Facts([("Old", _describe(self.old)), ("New", _describe(self.new))]),
        ]
        for title, names in (("Lost", self.lost), ("Gained", self.gained)):
            blocks += [Heading(title), Names(names)] if names else []
        for title, faults in (("Faults added", added), ("Faults removed", removed)):
            lines = list(map(_fault, faults))
            blocks += [Heading(title), Table(_FAULT_COLUMNS, lines)] if faults else []
        if changes := [(_PROPERTIES[key], _change(*pair)) for key, pair in self.properties.items()]:
            blocks += [Heading("Other changes"), Facts(changes)]
        return Document("opshim diff: two profiles", blocks)


def _kernels(profile: Profile) -> frozenset[str]:
    return profile.kernels | profile.autograd_kernels


def _only_in(profile: Profile, other: Profile) -> list[Fault]:
    """A fault is the same one after its reason was reworded."""

    def keyed(source: Profile) -> dict[tuple[str, str, str], Fault]:
        held = (fault for fault in source.faults if fault.applies_to(source.version, None))
        return {(fault.op, fault.status, fault.condition): fault for fault in held}

    mine, theirs = keyed(profile), keyed(other)
    return [mine[key] for key in sorted(mine.keys() - theirs.keys())]


def _describe(profile: Profile) -> str:
    release = f"{profile.backend} {profile.version}".strip()
    parts = [release, count(len(_kernels(profile)), "kernel")]
    parts += [f"torch {profile.torch_version}"] if profile.torch_version else []
    return ", ".join(parts + (["an estimate"] if profile.estimate else []))


def _fault(fault: Fault) -> Line:
    cells = [Cell(fault.op.removesuffix(".default")), Cell(fault.status)]
    more: list[Block] = [Paragraph(fault.reason)] if fault.reason else []
    return Line([*cells, Cell(fault.condition or "always")], fault.reason, more)


def _change(old: Any, new: Any) -> str:
    if isinstance(old, list):
        groups = {"now": set(new) - set(old), "no longer": set(old) - set(new)}
        return "; ".join(f"{word} {', '.join(sorted(g))}" for word, g in groups.items() if g)
    words = {"True": "yes", "False": "no", "None": "no limit"}
    return f"was {words.get(str(old), old)}, now {words.get(str(new), new)}"
