"""What a run did: one row for each op, status and route, and the shares that follow."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from opshim.report import schema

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
    #: `[module, line]` of a few calls. `modules` and `lines` do not say which go together.
    places: list[list[str]] = field(default_factory=list)
    io: list[str] = field(default_factory=list)

    @property
    def key(self) -> tuple[str, str, str]:
        return self.op, self.status, self.route

    @property
    def is_for_speed(self) -> bool:
        """Whether the backend could have served it, and opshim's kernels did as they are faster."""
        return self.reason == schema.FOR_SPEED and self.route in ("opencl", "decomposition")

    @property
    def known_places(self) -> list[list[str]]:
        """`places`, or for a report that was saved without them, the pairs that are certain."""
        if self.places:
            return self.places
        if len(self.lines) > 1 or not self.modules:
            return [["", line] for line in self.lines] + [[name, ""] for name in self.modules]
        return [[name, "".join(self.lines)] for name in self.modules]

    def to_dict(self) -> dict[str, Any]:
        data = asdict(self)
        extra = data.pop("extra")
        return {k: v for k, v in data.items() if v or k not in ("places", "io")} | extra

    def _absorb(self, other: "Row") -> None:
        self.calls += other.calls
        self.seconds += other.seconds
        self.bytes_copied += other.bytes_copied
        self.phases = [phase for phase in schema.PHASES if phase in self.phases + other.phases]
        self.via = distinct(self.via + other.via)
        self.io = [work for work in schema.IO if work in self.io + other.io]
        if other.known_places:
            self.places = distinct(self.known_places + other.known_places)[:_MOST_EXAMPLES]
        for name in ("modules", "lines", "signatures"):
            mine = getattr(self, name)
            most = max(len(mine), _MOST_EXAMPLES)
            setattr(self, name, distinct(mine + getattr(other, name))[:most])
        self.reason = self.reason or other.reason
        self.reproduction = self.reproduction or other.reproduction
        self.extra = other.extra | self.extra


@dataclass(repr=False)
class Run:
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
    #: The op in which `error` arose, if it arose in one.
    stopped_in: str = ""
    #: What was run, as the words after `opshim`: `audit`, a file and options, or `run` and a file.
    command: list[str] = field(default_factory=list)
    #: The script's own arguments. They may hold a secret, so they are never saved or published.
    arguments: list[str] = field(default_factory=list, compare=False)
    #: The address at which the backend takes bug reports.
    tracker: str = ""

    @property
    def is_emulated(self) -> bool:
        return bool(self.backend.get("emulated"))

    def is_gap(self, row: Row) -> bool:
        """Whether a row was not the backend's own to serve, or was forced away from it."""
        is_own = row.route == schema.own_route(self.backend.get("name"))
        return row.status != "native" or not (row.route == "native" or is_own or row.is_for_speed)

    @property
    def gaps(self) -> list[Row]:
        """The rows that the backend did not serve: unserved ones first, then the costliest."""
        return self.ranked(filter(self.is_gap, self.ops))

    def ranked(self, rows: Iterable[Row]) -> list[Row]:
        """By time. An emulator's says nothing of the backend, so there by copies and calls."""

        def rank(row: Row) -> tuple[Any, ...]:
            cost = self.left_device(row) if self.is_emulated else row.seconds
            return row.route != "none", -cost, -row.bytes_copied, -row.calls, row.key

        return sorted(rows, key=rank)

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
        left = (row for row in self.ops if row.route == "none" or self.left_device(row))
        return self.op_names - {row.op for row in left}

    @property
    def through_cpu_ops(self) -> set[str]:
        return {row.op for row in self.ops if self.left_device(row)}

    def left_device(self, row: Row) -> bool:
        """Whether its calls went through the CPU."""
        return row.route == "cpu" or (row.bytes_copied > 0 and self.is_gap(row))

    def _share(self, ops: set[str]) -> float | None:
        if self.error and ops == self.op_names:
            return None  # Nothing is known of the ops that the run did not reach.
        return len(ops) / len(self.op_names) if self.traced and self.ops else None

    @property
    def native_share(self) -> float | None:
        """The fraction of distinct ops that ran natively.

        None for an untraced or empty run, and in place of 1 for a run that an error cut short.
        """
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


def distinct(items: Iterable[Any]) -> list[Any]:
    # By repr, because faults are dicts, which cannot be hashed.
    return list({repr(item): item for item in items}.values())
