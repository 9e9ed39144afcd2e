"""Measures on one device, in a process of its own: the baseline never imports opshim."""

import contextlib
import multiprocessing
import os
import platform
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.opencl import kernels, training

# Drivers keep compiled code too, so a cold start must empty their caches as well as opshim's.
_CACHES = ("OPSHIM_CACHE_DIR", "CUDA_CACHE_PATH", "POCL_CACHE_DIR", "NEO_CACHE_DIR")


class Job(NamedTuple):
    part: str  # a workload, or "kernels"
    small: bool
    profiled: bool
    on_opencl: bool = False
    first_step_only: bool = False
    cache: Path | None = None  # None: the user's own


def keep_caches_in(folder: str | Path, *others: str) -> None:
    """For this process. `others` are the variables of further caches."""
    os.environ.update({name: os.path.join(folder, name) for name in (*_CACHES, *others)})


def context() -> Any:
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the usual check spoils CUDA for a fork
    multiprocessing.set_forkserver_preload(["torch", "torch._dynamo"])  # these take many seconds
    return multiprocessing.get_context("forkserver")


def run(job: Job) -> dict[str, Any]:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder) / "figures.pt"
        process = context().Process(target=_work, args=(job, target))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"the measurement of {job.part} failed with exit status {process.exitcode}")
        figures = torch.load(target, weights_only=True)
    print(f"{job.part}, {figures['device']}: {time.monotonic() - start:.0f} s", file=sys.stderr)
    return figures


def _work(job: Job, target: Path) -> None:
    if job.cache:
        keep_caches_in(job.cache)
    with contextlib.ExitStack() as stack:
        if job.on_opencl:
            import opshim

            device = opshim.device("opencl")
            name = f"OpenCL on {torch.opencl.get_device_name()}"
            session = stack.enter_context(opshim.patch(trace=False, report=False))
        else:
            device, name = baseline()
        if job.part == "kernels":
            figures = {"kernels": kernels.measure(device, job.small)}
        elif job.first_step_only:
            figures = training.first_step(job.part, device, job.small)
        else:
            figures = training.measure(job.part, device, job.small, job.profiled)
    rows = session.report.to_dict()["ops"] if job.on_opencl else []
    cpu_ops = [row["op"] for row in rows if row["route"] == "cpu"]
    torch.save(figures | {"device": name, "cpu_ops": cpu_ops}, target)


def baseline() -> tuple[torch.device, str]:
    if torch.cuda.is_available():
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        return torch.device("cuda"), f"CUDA on {torch.cuda.get_device_name()}"
    return torch.device("cpu"), f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
