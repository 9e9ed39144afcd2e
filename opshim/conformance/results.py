"""What to run and what came of it, as plain data. Imports no torch."""

from __future__ import annotations

import json
import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from opshim._base import files
from opshim._base.errors import InputError

_log = logging.getLogger(__name__)
FORMAT = 1
FORMS = ("value", "grad", "inplace", "out", "errors")
LAYOUTS = ("given", "strided", "transposed")
_SIZE_LIMIT = 64 << 20


@dataclass
class Plan:
    """One run. `emulate` names a profile, or else `device` names a real device."""

    #: The module that the worker processes run. The probe has one of its own.
    worker: ClassVar[str] = "opshim.conformance.worker"

    emulate: str | None = None
    device: str | None = None
    dtypes: list[str] = field(default_factory=lambda: ["float32"])
    patterns: list[str] = field(default_factory=list)
    #: Compare the decompositions with the CPU's kernels, on the CPU and with no device.
    decompositions: bool = False
    patched: bool = True
    patch_options: dict[str, Any] = field(default_factory=dict)
    forms: list[str] = field(default_factory=lambda: ["value", "grad", "inplace", "out"])
    layouts: list[str] = field(default_factory=lambda: list(LAYOUTS))
    special: bool = False
    samples: int | None = None
    #: Samples with a tensor of more elements than this are left out.
    largest: int | None = None
    slice: int | None = None
    seed: int = 0
    #: Add samples with mixed dtypes and with many dimensions.
    varied: bool = False
    #: With those, add samples that hold NaN.
    nan: bool = False


@dataclass
class Failure:
    """One form of one sample that differs from the CPU. `kind`: wrong, raised or crashed."""

    form: str
    layout: str
    sample: int
    kind: str
    message: str
    inputs: str

    @property
    def case(self) -> tuple[str, str, int]:
        return self.form, self.layout, self.sample


@dataclass
class Outcome:
    """One entry in one dtype. `status` is passed, failed, crashed, hung or skipped.

    `routes` lists, for each route but the native one, the ops that took it.
    """

    entry: str
    dtype: str
    status: str
    cases: int = 0
    failures: list[Failure] = field(default_factory=list)
    routes: dict[str, list[str]] = field(default_factory=dict)
    faults: list[dict[str, Any]] = field(default_factory=list)
    detail: str = ""
    reason: str = ""
    seconds: float = 0.0

    @property
    def key(self) -> tuple[str, str]:
        return self.entry, self.dtype

    @property
    def bad(self) -> bool:
        return self.status not in ("passed", "skipped")

    @property
    def round_trips(self) -> list[str]:
        return self.routes.get("cpu", [])

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Outcome:
        return cls(**{**data, "failures": [Failure(**item) for item in data["failures"]]})


@dataclass
class Results:
    plan: Plan
    outcomes: list[Outcome] = field(default_factory=list)
    torch_version: str = ""

    def counts(self, dtype: str) -> tuple[int, int, int]:
        """How many entries ran, how many passed, and how many passed with no round trip."""
        ran = [o for o in self.outcomes if o.dtype == dtype and o.status != "skipped"]
        passed = [o for o in ran if not o.bad]
        return len(ran), len(passed), sum(not o.round_trips for o in passed)

    def regressions(self, baseline: Results) -> list[Outcome]:
        """The outcomes with a case that fails here and passed in `baseline`."""
        before = {o.key: o for o in baseline.outcomes if o.status in ("passed", "failed")}
        return [
            now
            for now in self.outcomes
            if now.bad
            and now.key in before
            and (
                now.status != "failed"
                or {f.case for f in now.failures} - {f.case for f in before[now.key].failures}
            )
        ]

    def save(self, path: str | Path) -> None:
        files.write_atomic(Path(path), json.dumps({"format": FORMAT, **asdict(self)}, indent=1))

    @classmethod
    def load(cls, path: str | Path) -> Results:
        data = files.read_json(Path(path), _SIZE_LIMIT)
        try:
            if data["format"] == FORMAT:
                msgspec.convert(data, cls)
                # Unlike msgspec, the constructors refuse a key that they do not know.
                outcomes = [Outcome.from_dict(item) for item in data["outcomes"]]
                return cls(Plan(**data["plan"]), outcomes, data["torch_version"])
        except (KeyError, TypeError, ValueError):
            _log.debug("%s cannot be read", path, exc_info=True)
        raise InputError(f"{path} does not hold conformance results of format {FORMAT}")


@dataclass
class ProbePlan(Plan):
    """What a probe's workers are asked to do."""

    worker: ClassVar[str] = "opshim.conformance.probe.worker"

    varied: bool = True
    nan: bool = True
    #: Modules that bring the backend, if opshim does not know it by name.
    imports: list[str] = field(default_factory=list)
    #: Rules for the calls that have ended a worker, which later workers leave to the CPU.
    fatal: list[dict[str, Any]] = field(default_factory=list)
