"""Saves the source of every OpenCL program that the workloads, or some tests, would build.

    python -m benchmarks.opencl.capture FOLDER [--gpu] [--tests PYTEST_ARGUMENTS...]

Nothing is built or launched, so it is quick, every result is garbage, and tests may fail. FOLDER
gets one complete `.cl` file for each program, and `launches.tsv`: who launched which kernel of
which file, with how many work-groups of what size.
"""

import argparse
import dataclasses
import hashlib
import os
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import torch

import opshim
from benchmarks import workloads
from opshim.impls.opencl.runtime.context import current
from opshim.impls.opencl.runtime.programs import Program


def capture(folder: Path, gpu: bool, tests: list[str] | None) -> None:
    os.environ["OPSHIM_OPENCL_TUNE"] = "0"  # the tuner would choose among launches of no length
    device, runtime = opshim.device("opencl"), current()
    if gpu:
        runtime.limits = dataclasses.replace(
            runtime.limits, is_cpu=False, group=256, compute_units=64, local_bytes=48 << 10
        )
    folder.mkdir(parents=True, exist_ok=True)
    launches: list[str] = []
    workload = ""

    def build(program: Any, runtime: Any, source: str) -> None:
        program._runtime = runtime
        program.file = f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.cl"
        (folder / program.file).write_text(source, encoding="utf-8")

    def launch(program: Any, name: str, groups: Any, local: Any, *args: Any) -> None:
        caller = os.environ.get("PYTEST_CURRENT_TEST", workload)
        if groups:
            launches.append(f"{caller}\t{name}\t{program.file}\t{groups}\t{local}\n")

    with mock.patch.multiple(Program, __init__=build, launch=launch):
        if tests:
            # A test must get past its first comparison to reach its other ops.
            with (
                mock.patch("torch.testing.assert_close"),
                mock.patch("torch.equal"),
                mock.patch("tests.opencl.parity.difference", return_value=None),
            ):
                pytest.main(["-q", "--tb=no", *tests])
        else:
            for workload in workloads.NAMES:
                torch.manual_seed(0)
                with opshim.patch(report=False, trace=False):
                    workloads.make_step(workload, device)()
    (folder / "launches.tsv").write_text("".join(launches), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gpu", action="store_true", help="take a GPU's paths on any device")
    parser.add_argument("--tests", nargs=argparse.REMAINDER, help="run pytest, not the workloads")
    capture(**vars(parser.parse_args()))
