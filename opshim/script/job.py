"""What to run, and how. Plain data that is handed to other processes; no torch."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opshim._base.errors import InputError
from opshim._base.files import unreadable
from opshim.report import Report

_MOVES = re.compile(
    r"aten::(_to_copy|copy_|_copy_from\w*|empty\w*|detach|lift_fresh|_has_\w+)(\.\w+)?"
)


@dataclass(frozen=True)
class InputSpec:
    """A tensor to make up, as `--input` describes it."""

    shape: tuple[int, ...]
    dtype: str = "float32"


@dataclass(frozen=True)
class Program:
    """A script with its arguments, or with `inputs`, a file whose model is to be called."""

    target: str
    args: tuple[str, ...] = ()
    #: Whether `target` is a module's name, as after `python -m`.
    is_module: bool = False
    model: str | None = None
    inputs: tuple[InputSpec, ...] = ()

    def check(self) -> None:
        """Refuse a file that cannot be run, before anything slow is done."""
        if self.is_module or os.path.isfile(os.path.join(self.target, "__main__.py")):
            return
        try:
            open(self.target, "rb").close()
        except (OSError, ValueError) as error:
            raise unreadable(self.target, error) from None
        if self.target.lower().endswith(".ipynb"):
            raise InputError(f"{self.target} is a notebook: use `%load_ext opshim` in a cell")


@dataclass(frozen=True)
class Job:
    #: A folder through which the job's processes hand over their reports.
    spool: Path
    backend: str | None = None
    emulate: str | None = None
    #: Keywords for `patch()`.
    options: dict[str, Any] = field(default_factory=dict)
    #: For an audit, the optimizer steps to stop after.
    steps: int | None = None
    #: Whether an earlier process has looked for an accelerator, and found none.
    found_none: bool = False
    #: Whether Python processes that the script starts as programs join the job.
    children: bool = True
    #: Whether each model on the OpenCL device is compiled.
    compiles: bool = False

    @property
    def is_audit(self) -> bool:
        return self.steps is not None

    @property
    def stopped(self) -> Path:
        """Exists once an audit has cut the script short."""
        return self.spool / "stopped"

    @property
    def start_again(self) -> Path:
        """Exists if looking for an accelerator found none, and left no room to emulate one."""
        return self.spool / "start-again"

    @property
    def in_flight(self) -> Path:
        """Holds the name of the op that an audited script is running, padded with zeros."""
        return self.spool / "in-flight"

    @property
    def refusal(self) -> Path:
        """Holds the message of an error in the command's own arguments."""
        return self.spool / "refusal"

    @property
    def originals(self) -> Path:
        """Holds the earlier contents of the files that an audited script has replaced."""
        return self.spool / "originals"

    def reports(self) -> list[Report]:
        return [Report.load(path) for path in sorted(self.spool.glob("*.json"))]


def combined(reports: list[Report]) -> Report:
    """One report for a script and its workers, of which many never touch the device."""
    whole = Report.merge([each for each in reports if each.ops or each.error] or reports[:1])
    # The first is the script that the user ran, even if it only launched the others.
    whole.command = reports[0].command or whole.command
    return whole


def computed_anything(report: Report) -> bool:
    """Whether the device did more than to receive tensors."""
    return bool(report.unserved) or not all(map(_MOVES.fullmatch, report.op_names))
