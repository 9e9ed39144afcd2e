"""Times kernels and training steps on the OpenCL device, beside CUDA eager or else the CPU.

The exit status is 1 if a result differs from the baseline's, or an op ran on the CPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.opencl import results

_PARTS = (*workloads.NAMES, "kernels")
# Drivers keep compiled code too, so a cold start must empty their caches as well as opshim's.
_CACHES = ("OPSHIM_CACHE_DIR", "CUDA_CACHE_PATH", "POCL_CACHE_DIR", "NEO_CACHE_DIR")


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


def _work(kind: str, folder: Path, *words: str, cache: Path | None = None) -> dict[str, Any]:
    print(f"{kind}: {' '.join(words)}", file=sys.stderr, flush=True)
    target = folder / "figures.pt"
    caches = {name: str(cache / name) for name in _CACHES} if cache else {}
    command = [sys.executable, "-m", "benchmarks.opencl.worker", kind, str(target), *words]
    if subprocess.run(command, env=os.environ | caches, check=False).returncode:
        sys.exit(f"the measurement on {kind} failed")
    return torch.load(target, weights_only=True)


def _on_opencl(parts: list[str], flags: list[str], folder: Path) -> dict[str, Any]:
    """Runs each workload in a process with empty caches, and then in one that finds them filled."""
    merged: dict[str, Any] = {"cpu_ops": {}}
    for name in parts:
        cache = None if name == "kernels" else folder / name
        cold = _work("opencl", folder, name, "--first", *flags, cache=cache) if cache else None
        warm = _work("opencl", folder, name, *flags, cache=cache)
        if cold:
            warm[name] |= {
                "cold_step": cold[name]["first_step"],
                "warm_step": warm[name]["first_step"],
            }
        merged |= warm | {"cpu_ops": merged["cpu_ops"] | warm["cpu_ops"]}
    return merged


def main() -> int:
    options = _arguments()
    small = options.size == "small" if options.size else not torch.cuda.is_available()
    parts = [name for name in _PARTS if name in options.only]
    flags = ["--small"] * small + ["--profile"] * options.profile
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.no_cold:
            ours = _work("opencl", folder, *parts, *flags)
        else:
            ours = _on_opencl(parts, flags, folder)
        theirs = _work("baseline", folder, *parts, *flags)

    steps = {n: results.compare_workload(n, ours[n], theirs[n]) for n in parts if n != "kernels"}
    kernels = {
        name: results.compare_kernel(figures, theirs["kernels"][name.removesuffix(" (CLBlast)")])
        for name, figures in ours.get("kernels", {}).items()
    }
    failures = [f"WRONG: {name}" for name, row in (steps | kernels).items() if not row["correct"]]
    failures += [
        f"ON THE CPU in {n}: {', '.join(ops)}" for n, ops in ours["cpu_ops"].items() if ops
    ]
    figures = {
        "device": ours["device"],
        "baseline": theirs["device"],
        "torch": torch.__version__,
        "workloads": steps,
        "kernels": kernels,
        "failures": failures,
    }
    sys.stdout.reconfigure(errors="replace")  # an old Windows console lacks some of the signs
    print(results.markdown(figures))
    if options.output:
        options.output.write_text(json.dumps(figures, indent=1), encoding="utf-8")
    if options.plot:
        results.plot(figures, options.plot)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
