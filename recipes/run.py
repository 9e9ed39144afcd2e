"""Run stock recipes unedited under `opshim run`, and compare their numbers with the CPU's.

Each recipe prints one line of JSON: the type of device that it ran on, and lists of numbers.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from opshim import Report

HERE = Path(__file__).resolve().parent


class Recipe(NamedTuple):
    packages: tuple[str, ...]
    #: The largest difference allowed, as a share of the largest number in the CPU's list.
    tolerance: float = 1e-3
    launcher: tuple[str, ...] = ()


# Those in 16 bits get 2e-2, which is five roundings of a bfloat16.
RECIPES = {
    "trainer_lora": Recipe(("transformers", "peft", "accelerate"), 2e-2),
    "accelerate_state": Recipe(
        ("accelerate",), launcher=("-m", "accelerate.commands.launch", "--num_processes", "1")
    ),
    "diffusers_ddpm": Recipe(("diffusers",)),
    "lightning_fit": Recipe(("lightning",)),
    "mask_rcnn": Recipe(("torchvision",), 2e-2),
    "yolo": Recipe(("ultralytics",)),
    "pyg_graphs": Recipe(("torch-geometric",)),
    "four_bit": Recipe(("transformers", "bitsandbytes")),
}
#: The options of `opshim run`, and the type of device that the recipe must then name.
TARGETS = {
    "opencl": (("--backend", "opencl"), "opencl"),
    "directml": (("--emulate", "directml"), "emulated"),
}
OFFLINE = {"HF_HUB_OFFLINE": "1", "YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0"}


class Failure(Exception):
    pass


def run(name: str, target: str, seconds: float) -> tuple[dict[str, Any], Report | None]:
    """What the recipe printed, and opshim's report unless `target` is "cpu"."""
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, **OFFLINE, "YOLO_CONFIG_DIR": folder, "PYTHONIOENCODING": "utf-8"}
        # Ultralytics fetches a font, which it needs only for plots, unless it finds this file.
        Path(folder, "Ultralytics").mkdir()
        Path(folder, "Ultralytics", "Arial.ttf").touch()
        report, command = Path(folder, "report.json"), [sys.executable]
        if target == "cpu":
            env["CUDA_VISIBLE_DEVICES"] = "-1"
        else:
            command += ["-m", "opshim", "run", *TARGETS[target][0], "-o", str(report)]
        command += [*RECIPES[name].launcher, str(HERE / f"{name}.py")]
        text: dict[str, Any] = {"capture_output": True, "encoding": "utf-8", "errors": "replace"}
        try:
            done = subprocess.run(command, cwd=folder, env=env, timeout=seconds, **text)
        except subprocess.TimeoutExpired:
            raise Failure(f"on {target} it did not end in {seconds:g} s") from None
        results = [line for line in done.stdout.splitlines() if line.startswith('{"')]
        if done.returncode or not results:
            ending = "\n".join(done.stderr.splitlines()[-30:])
            raise Failure(f"on {target} it exited with status {done.returncode}:\n{ending}")
        return json.loads(results[-1]), None if target == "cpu" else Report.load(report)


def difference(found: list[float], expected: list[float]) -> float:
    if len(found) != len(expected) or not all(map(math.isfinite, found + expected)):
        return math.inf
    return max(abs(a - b) for a, b in zip(found, expected, strict=True)) / max(map(abs, expected))


def judge(
    name: str, target: str, expected: dict[str, Any], found: dict[str, Any], report: Report
) -> str:
    if (expected["device"], found["device"]) != ("cpu", TARGETS[target][1]) or not report.ops:
        raise Failure(f"it ran on {found['device']}, and the reference on {expected['device']}")
    differences = {
        key: difference(found[key], expected[key]) for key in expected.keys() - {"device"}
    }
    key = max(differences, key=differences.__getitem__)
    if differences[key] > RECIPES[name].tolerance:
        raise Failure(f"{key} differ by {differences[key]:.1e}:\n{found[key]}\n{expected[key]}")
    on_cpu = sorted({row.op for row in report.gaps if row.route == "cpu"})
    return f"within {differences[key]:.0e}; on the CPU: {', '.join(on_cpu) or 'nothing'}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="RECIPE", help=", ".join(RECIPES))
    parser.add_argument("--on", action="append", choices=TARGETS, help="by default, both")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes run at once")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for each process")
    args = parser.parse_args()
    names, targets = args.names or list(RECIPES), args.on or list(TARGETS)
    if unknown := set(names) - RECIPES.keys():
        parser.error(f"there is no recipe {min(unknown)!r}: choose from {', '.join(RECIPES)}")
    packages = sorted({"torch"}.union(*(RECIPES[name].packages for name in names)))
    try:
        print(", ".join(f"{package} {metadata.version(package)}" for package in packages))
    except metadata.PackageNotFoundError as error:
        parser.error(f"{error.name} is not installed: pip install -r {HERE / 'requirements.txt'}")
    failures = 0
    with ThreadPoolExecutor(args.jobs) as pool:
        runs = {
            (name, target): pool.submit(run, name, target, args.timeout)
            for target in (*targets, "cpu")
            for name in names
        }
        for name, target in ((name, target) for name in names for target in targets):
            try:
                expected = runs[name, "cpu"].result()[0]
                outcome = "ok, " + judge(name, target, expected, *runs[name, target].result())
            except Failure as failure:
                failures += 1
                outcome = f"FAILED: {failure}"
            print(f"{name:18}{target:10}{outcome}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
