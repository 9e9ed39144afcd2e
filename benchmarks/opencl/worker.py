"""Measures on one device, in a process of its own: the baseline never imports opshim."""

import contextlib
import platform
import sys
from typing import Any

import torch

from benchmarks.opencl import kernels, training


def _open(kind: str, stack: contextlib.ExitStack) -> tuple[torch.device, str, Any]:
    if kind == "opencl":
        import opshim

        device = opshim.device("opencl")
        session = stack.enter_context(opshim.patch(trace=False, report=False))
        return device, torch.opencl.get_device_name(), session
    if torch.cuda.is_available():
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        return torch.device("cuda"), f"CUDA on {torch.cuda.get_device_name()}", None
    return torch.device("cpu"), f"{platform.machine()} CPU, {torch.get_num_threads()} threads", None


def main(kind: str, target: str, *words: str) -> None:
    small, profiled, first_only = (flag in words for flag in ("--small", "--profile", "--first"))
    figures: dict[str, Any] = {}
    for name in (word for word in words if not word.startswith("--")):
        with contextlib.ExitStack() as stack:
            device, figures["device"], session = _open(kind, stack)
            if name == "kernels":
                figures[name] = kernels.measure(device, small)
            elif first_only:
                figures[name] = training.first_step(name, device, small)
            else:
                figures[name] = training.measure(name, device, small, profiled)
        rows = session.report.to_dict()["ops"] if session else []
        figures.setdefault("cpu_ops", {})[name] = [r["op"] for r in rows if r["route"] == "cpu"]
    torch.save(figures, target)


if __name__ == "__main__":
    main(*sys.argv[1:])
