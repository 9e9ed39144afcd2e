"""What a probe's workers are asked to do. Imports no torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar

from opshim.conformance.results import Plan


@dataclass
class ProbePlan(Plan):
    worker: ClassVar[str] = "opshim.conformance.probe.worker"

    varied: bool = True
    #: Modules that bring the backend, if opshim does not know it by name.
    imports: list[str] = field(default_factory=list)
    #: Rules for the calls that have ended a worker, which later workers leave to the CPU.
    fatal: list[dict[str, Any]] = field(default_factory=list)
