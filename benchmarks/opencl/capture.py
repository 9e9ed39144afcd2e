"""Saves the source of every OpenCL program that the workloads, or some tests, would build.

    python -m benchmarks.opencl.capture FOLDER [--gpu] [--tests PYTEST_ARGUMENTS...]

Nothing is built or launched, so it is quick, every result is garbage, and tests may fail. FOLDER
gets one complete `.cl` file for each program, and `launches.tsv`: who launched which kernel of
which file, with how many work-groups of what size.
"""

import argparse
import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import pytest

import opshim
from benchmarks import workloads
from opshim.impls.opencl.runtime.api import current, forget_plans
from opshim.impls.opencl.runtime.programs import Program
from opshim.impls.opencl.runtime.vendors import NVIDIA

GPU: dict[str, Any] = {
    "is_cpu": False,
    "family": NVIDIA,
    "group": 256,
    "compute_units": 64,
    "local_bytes": 48 << 10,
}


class Captured(NamedTuple):
    caller: str
    kernel: str
    file: str
    groups: Any
    local: Any


@contextlib.contextmanager
def capturing(folder: Path, caller: str = "", **limits: Any) -> Iterator[list[Captured]]:
    """Saves programs and lists launches, in place of running them, on a device of these limits."""
    opshim.device("opencl")
    runtime, launches = current(), list[Captured]()
    folder.mkdir(parents=True, exist_ok=True)

    def build(program: Any, runtime: Any, source: str) -> None:
        program._runtime = runtime
        program.file = f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.cl"
        (folder / program.file).write_text(source, encoding="utf-8")

    def launch(program: Any, name: str, groups: Any, local: Any, *args: Any, **_: Any) -> None:
        if groups:
            who = caller or os.environ.get("PYTEST_CURRENT_TEST", "")
            launches.append(Captured(who, name, program.file, groups, local))

    with contextlib.ExitStack() as stack:
        # The tuner would choose among launches of no length.
        stack.enter_context(mock.patch.dict(os.environ, OPSHIM_OPENCL_TUNE="0"))
        stack.enter_context(mock.patch.object(runtime, "programs", {}))
        stack.enter_context(
            mock.patch.multiple(Program, __init__=build, launch=launch, most_items=lambda *_: 1024)
        )
        stack.callback(setattr, runtime, "limits", runtime.limits)
        stack.callback(forget_plans)
        runtime.limits = dataclasses.replace(runtime.limits, **limits)
        forget_plans()
        yield launches


def of_workload(name: str, folder: Path, **limits: Any) -> list[Captured]:
    with capturing(folder, name, **limits) as launches, opshim.patch(report=False, trace=False):
        workloads.make_step(name, opshim.device("opencl"))()
    return launches


def capture(folder: Path, gpu: bool, tests: list[str] | None) -> None:
    limits = GPU if gpu else {}
    if tests:
        # A test must get past its first comparison to reach its other ops.
        with (
            capturing(folder, **limits) as launches,
            mock.patch("torch.testing.assert_close"),
            mock.patch("torch.equal"),
            mock.patch("opshim.tools.selftest.checks.difference", return_value=None),
        ):
            pytest.main(["-q", "--tb=no", *tests])
    else:
        launches = [x for name in workloads.NAMES for x in of_workload(name, folder, **limits)]
    lines = ("\t".join(map(str, launch)) + "\n" for launch in launches)
    (folder / "launches.tsv").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gpu", action="store_true", help="take an NVIDIA GPU's paths")
    parser.add_argument("--tests", nargs=argparse.REMAINDER, help="run pytest, not the workloads")
    capture(**vars(parser.parse_args()))
