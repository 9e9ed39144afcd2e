"""Runs the probes, and survives whatever happens to them."""

import json
import os
import platform
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

from opshim._base import processes
from opshim._base.package import __version__
from opshim.report.text import clip, one_line

_CHILD = "from opshim.tools.doctor.probes import main; main(*sys.argv[1:])"


def examine(timeout: float) -> dict[str, Any]:
    """Everything that the probes found. One that failed has a `problem`, and maybe `timed_out`."""
    with ThreadPoolExecutor(4) as pool:
        opencl = pool.submit(_ask, timeout, "opencl")
        torch = _ask(timeout, "torch")
        installed = torch.pop("backends", {})
        answers = {
            name: pool.submit(_ask, timeout, "backend", name, entry["module"])
            for name, entry in installed.items()
        }
        backends = [
            {
                "name": name,
                "package": entry["package"],
                "version": _version(entry["package"]),
                "loads_with_torch": bool(entry.get("automatic")),
                **answers[name].result(),
            }
            for name, entry in installed.items()
        ]
    return {
        "opshim": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "torch": {"version": _version("torch"), **torch},
        "backends": backends,
        "opencl": {"pyopencl": _version("pyopencl"), "devices": [], **opencl.result()},
    }


def list_patches(timeout: float, usable: list[str]) -> dict[str, Any]:
    """What is changed for the first of these devices, or else for an emulated DirectML."""
    return _ask(timeout, "patches", *usable[:1])


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


def _ask(timeout: float, *question: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="opshim-", ignore_cleanup_errors=True) as folder:
        answer = Path(folder, "answer.json")
        env = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
        status, last = processes.run(_CHILD, answer, *question, seconds=timeout, env=env)
        if status is None:
            return {"problem": f"it gave no answer in {timeout:g} s", "timed_out": True}
        if answer.exists() and status == 0:
            found = json.loads(answer.read_text(encoding="utf-8"))
        else:
            ending = f"it crashed: the process {processes.describe_exit(status)}"
            found = {"problem": f"{ending}, after printing: {last}" if last else ending}
    if "problem" in found:
        found["problem"] = clip(one_line(found["problem"]), 500)
    return found
