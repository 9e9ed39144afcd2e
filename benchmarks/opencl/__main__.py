"""Times kernels and training steps on the OpenCL device, beside CUDA eager or else the CPU.

The exit status is 1 if a result differs from the baseline's, or an op ran on the CPU.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.opencl import results
from benchmarks.opencl.worker import Job, run
from opshim._base.files import write_atomic

_PARTS = (*workloads.NAMES, "kernels")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.opencl", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=_PARTS, default=_PARTS, help="the parts to run")
    add("--size", choices=("small", "full"), help="default: full beside CUDA, else small")
    add("--no-cold", action="store_true", help="use the usual kernel cache, and time no first step")
    add("--profile", action="store_true", help="list each step's time by op and kernel")
    add("-o", "--output", type=Path, help="save the figures as JSON")
    add("--plot", type=Path, help="save a plot of the ratios (needs matplotlib)")
    return parser.parse_args()


def _on_opencl(job: Job, cold: bool) -> dict[str, Any]:
    """With `cold`, runs in a process with empty caches, and then in one that finds them filled."""
    job = job._replace(on_opencl=True)
    if not cold or job.part == "kernels":
        return run(job)
    with tempfile.TemporaryDirectory() as folder:
        job = job._replace(cache=Path(folder))
        first, figures = run(job._replace(first_step_only=True)), run(job)
    return figures | {"cold_step": first["first_step"], "warm_step": figures["first_step"]}


def _add(figures: dict[str, Any], job: Job, cold: bool) -> None:
    ours, theirs = _on_opencl(job, cold), run(job)
    figures.update(device=ours["device"], baseline=theirs["device"])
    if job.part == "kernels":
        rows = figures["kernels"] = {
            name: results.compare_kernel(row, theirs["kernels"][name.removesuffix(" (CLBlast)")])
            for name, row in ours["kernels"].items()
        }
    else:
        rows = {job.part: results.compare_workload(job.part, ours, theirs)}
        figures["workloads"] |= rows
    figures["failures"] += [f"WRONG: {name}" for name, row in rows.items() if not row["correct"]]
    figures["failures"] += [f"ON THE CPU in {job.part}: {op}" for op in ours["cpu_ops"]]


def main() -> int:
    options = _arguments()
    small = options.size == "small" if options.size else not torch.cuda.is_available()
    figures = {"torch": torch.__version__, "workloads": {}, "kernels": {}, "failures": []}
    for part in options.only:
        _add(figures, Job(part, small, options.profile), not options.no_cold)
        if options.output:  # after each part, so that a run which is cut short leaves something
            write_atomic(options.output, json.dumps(figures, indent=1))
    sys.stdout.reconfigure(errors="replace")  # an old Windows console lacks some of the signs
    print(results.markdown(figures))
    if options.plot:
        results.plot(figures, options.plot)
    return bool(figures["failures"])


if __name__ == "__main__":
    sys.exit(main())
