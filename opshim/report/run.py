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
        self.via = distinct(self.via + other.via)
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


def distinct(items: Iterable[Any]) -> list[Any]:
    # By repr, because faults are dicts, which cannot be hashed.
    return list({repr(item): item for item in items}.values())
