"""Runs the checks and the timings, and lays them out as a table."""

import logging
import platform
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from opshim._base.package import __version__
from opshim.impls.opencl.products.tuning import seconds_of
from opshim.impls.opencl.runtime.api import limits
from opshim.report.document import Cell, Column, Document, Facts, Line, Paragraph, Table
from opshim.report.output import Renderable
from opshim.report.text import clip, count, duration, one_line, size
from opshim.tools.selftest.checks import CHECKS, first_difference

_log = logging.getLogger(__name__)


class _Wrong(Exception):
    """A result differs from the CPU's."""


@dataclass
class Result:
    name: str
    status: str  # right, wrong or failed
    detail: str
    seconds: float  # mostly those of building its programs


@dataclass
class Results(Renderable):
    facts: dict[str, str]
    results: list[Result]

    @property
    def bad(self) -> list[str]:
        return [result.name for result in self.results if result.status != "right"]

    def to_dict(self) -> dict[str, Any]:
        return {"device": self.facts, "results": [asdict(result) for result in self.results]}

    def document(self) -> Document:
        total = count(len(self.results), "check")
        verdict = Paragraph(f"{len(self.results) - len(self.bad)} of {total} passed.", "good")
        if self.bad:
            verdict = Paragraph(f"{verdict.text} Not right: {', '.join(self.bad)}.", "bad")
        columns = [Column("Check"), Column("Result"), Column("Took", "number"), Column("Detail")]
        lines = []
        for result in self.results:
            status = Cell(result.status, "good" if result.status == "right" else "bad")
            took = Cell(duration(result.seconds), value=result.seconds)
            lines.append(Line([Cell(result.name), status, took, Cell(result.detail)]))
        facts = Facts(list(self.facts.items()))
        return Document("opshim selftest", [verdict, facts, Table(columns, lines)])


def _facts() -> dict[str, str]:
    device = limits()
    return {
        "device": f"{device.name} ({'CPU' if device.is_cpu else f'GPU, {device.family.name}'})",
        "driver": f"{device.platform} {device.driver}",
        "cores": f"{device.compute_units}, with {size(device.local_bytes)} of local memory each",
        "memory": f"{size(device.memory_bytes)}, at most {size(device.buffer_bytes)} a buffer",
        "float64": "yes" if device.fp64 else "no",
        "versions": f"opshim {__version__}, torch {torch.__version__}, {platform.platform()}",
    }


def _compare(device: torch.device, case: tuple[Any, ...]) -> str:
    if problem := first_difference(device, *case):
        raise _Wrong(problem)
    return ""


def _product_speed(device: torch.device) -> str:
    side = 256 if limits().is_cpu else 2048
    a, b = torch.randint(-4, 5, (2, side, side)).float()  # whole numbers sum exactly
    left, right = a.to(device), b.to(device)
    if not torch.equal((left @ right).cpu(), a @ b):
        raise _Wrong("the product differs from the CPU's")
    seconds = seconds_of(lambda: left @ right)
    return f"{2 * side**3 / seconds / 1e9:,.1f} GFLOP/s, float32, {side} x {side}"


def _copy_speed(device: torch.device) -> str:
    host = torch.arange(1 << (20 if limits().is_cpu else 25), dtype=torch.int32)
    source = host.to(device)
    target = torch.empty_like(source)
    within = host.nbytes / seconds_of(lambda: target.copy_(source)) / 1e9
    if not torch.equal(target.cpu(), host):
        raise _Wrong("the copy differs from its source")
    up = host.nbytes / seconds_of(lambda: target.copy_(host)) / 1e9
    down = host.nbytes / seconds_of(lambda: host.copy_(target)) / 1e9
    return f"{within:,.1f} GB/s on the device, {up:,.1f} to it, {down:,.1f} from it"


def examine(device: torch.device, progress: Callable[[str, int, int], None]) -> Results:
    """Nothing runs under `patch()`, so no other route can stand in for a kernel that fails."""
    work = {name: partial(_compare, case=case) for name, case in CHECKS.items()}
    work |= {"product's speed": partial(_product_speed), "copy's speed": partial(_copy_speed)}
    results: list[Result] = []
    for name, run in work.items():
        progress(name, len(results), len(work))
        start = time.monotonic()
        try:
            status, detail = "right", run(device)
        except _Wrong as wrong:
            status, detail = "wrong", str(wrong)
        except Exception as error:
            _log.debug("the check %s failed", name, exc_info=True)
            status, detail = "failed", f"{type(error).__name__}: {error}"
        results.append(Result(name, status, clip(one_line(detail), 600), time.monotonic() - start))
    return Results(_facts(), results)
