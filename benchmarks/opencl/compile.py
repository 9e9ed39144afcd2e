"""Builds the workloads' programs with AMD's and Intel's GPU compilers, and lists their spills.

    python -m benchmarks.opencl.compile [--targets gfx1030 dg2] [--match "contract|attend"]

No GPU is needed, and nothing is run. The programs are those that the cost model chooses first on
each GPU. AMD's compiler is clang with ROCm's device libraries, and Intel's is ocloc. Results are
cached by compiler, target and source. The exit status is 1 if a program fails or a loop spills.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.opencl import capture, compilers, units
from benchmarks.opencl.compilers import CompileError, Usage
from opshim._base.files import write_atomic
from opshim.impls.opencl.runtime import vendors
from opshim.impls.opencl.runtime.api import cache_directory

_ANY = {"is_cpu": False, "group": 256, "max_group": 256, "local_bytes": 64 << 10}
_AMD = _ANY | {"fp64": True, "argument_bytes": 1024}
_INTEL = _ANY | {"fp64": False, "argument_bytes": 2048}
TARGETS: dict[str, dict[str, Any]] = {
    # RX 580, Radeon VII, RX 6800 XT, RX 7900 XTX and RX 9070 XT
    "gfx803": _AMD | {"family": vendors.GCN, "compute_units": 36, "local_bytes": 32 << 10},
    "gfx906": _AMD | {"family": vendors.GCN, "compute_units": 60},
    "gfx1030": _AMD | {"family": vendors.RDNA, "compute_units": 36},
    "gfx1100": _AMD | {"family": vendors.RDNA, "compute_units": 48},
    "gfx1201": _AMD | {"family": vendors.RDNA, "compute_units": 32},
    # Tiger Lake's Iris Xe, Arc A770 and Battlemage B580
    "tgllp": _INTEL | {"family": vendors.XE, "compute_units": 6},
    "dg2": _INTEL | {"family": vendors.ARC, "compute_units": 32},
    "bmg": _INTEL | {"family": vendors.XE2, "compute_units": 20},
}
_MEMORY = {"memory_bytes": 8 << 30, "buffer_bytes": 4 << 30}
_COLUMNS = ("target", "program", "kernel", "registers", "spilled bytes", "in loops", "", "build s")
_TOTALS = (
    *("target", "programs", "kernels", "most registers", "use scratch memory"),
    *("spill in a loop or fail", "build s", "longest build s"),
)


def label(source: str) -> str:
    """What a product's or attention's program is, from its macros."""
    macros = dict(re.findall(r"(?m)^#define (\w+) (\S+)$", source.partition("#line 1")[0]))
    if "FEATURE_BLOCKS" in macros:
        return f"attention {64 * int(macros['FEATURE_BLOCKS'])}"
    if "WALKED" in macros:
        return f"attention {macros['FEATURES']}, pass {macros['PASS']}"
    if "BM" not in macros:
        return ""
    kind = "convolution" if "RANK" in macros else "product"
    reads = (f"{'k' if macros[f'{x}_ALONG_K'] == '1' else 'r'}{macros[f'{x}_WIDTH']}" for x in "AB")
    whole = " whole" if macros.get("WHOLE_SLABS") == "1" else ""
    return f"{kind} {macros['BM']}x{macros['BN']}x{macros['BK']} {'/'.join(reads)}{whole}"


def _spent() -> float:
    """The compilers' CPU seconds so far, which a busy machine does not stretch."""
    times = os.times()
    return times.children_user + times.children_system


def build(
    command: Sequence[str], version: str, target: str, source: Path
) -> tuple[list[Usage], float]:
    key = hashlib.sha256(repr((version, target, source.name)).encode()).hexdigest()[:16]
    saved = source.with_name(f"{key}.json")
    if not saved.exists():
        start = _spent()
        compiler = compilers.clang if target.startswith("gfx") else compilers.ocloc
        usages = compiler(command, target, source)
        write_atomic(saved, json.dumps([usages, _spent() - start]))
    rows, seconds = json.loads(saved.read_bytes())
    return [Usage(*row) for row in rows], seconds


@dataclass
class Total:
    """What one target's programs came to."""

    usages: list[Usage] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    failures: int = 0

    @property
    def bad(self) -> int:
        return self.failures + sum(usage.spills_in_a_loop for usage in self.usages)

    def cells(self) -> tuple[object, ...]:
        registers = max((usage.registers for usage in self.usages), default="")
        spilling = sum(usage.spilled > 0 for usage in self.usages)
        times = f"{sum(self.seconds):.0f}", f"{max(self.seconds, default=0):.1f}"
        return len(self.seconds), len(self.usages), registers, spilling, self.bad, *times


def tabulate(target: str, args: argparse.Namespace) -> Total:
    """Prints the target's rows."""
    command = args.clang if target.startswith("gfx") else args.ocloc
    version = "" if args.list else compilers.output_of([*command, "--version"])
    launched: dict[str, set[str]] = {}
    device = TARGETS[target] | _MEMORY
    for name in args.workloads:
        if name == units.NAME:
            launches = units.launches(args.cache, name=target, **device)
        else:
            launches = capture.of_workload(name, args.cache, **device)
        for launch in launches:
            launched.setdefault(launch.file, set()).add(launch.kernel)
    total = Total()
    for file, kernels in launched.items():
        source = args.cache / file
        title = f"{label(source.read_text(encoding='utf-8'))} {source.stem[:6]}".strip()
        kernels = {kernel for kernel in kernels if re.search(args.match, f"{title} {kernel}")}
        if kernels and args.list:
            _row(target, title, ", ".join(sorted(kernels)))
        elif kernels:
            try:
                usages, seconds = build(command, version, target, source)
            except CompileError as error:
                print(f"{source} does not build for {target}:\n{error}", file=sys.stderr)
                total.failures += 1
                continue
            total.seconds.append(seconds)
            for usage in (usage for usage in usages if usage.kernel in kernels):
                _row(target, title, *("" if x is None else x for x in usage), f"{seconds:.1f}")
                total.usages.append(usage)
    return total


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _heading(columns: Sequence[str]) -> None:
    _row(*columns)
    _row(*["---"] * len(columns))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    names = (*workloads.NAMES, units.NAME)
    add("--workloads", nargs="+", choices=names, default=names)
    add("--match", type=re.compile, default="", metavar="REGEX", help="on `program kernel`")
    add("--list", action="store_true", help="name the programs, and build none")
    add("--clang", type=shlex.split, default="clang", metavar="COMMAND")
    add("--ocloc", type=shlex.split, default="ocloc", metavar="COMMAND")
    add("--cache", type=Path, default=cache_directory() / "offline", metavar="FOLDER")
    args = parser.parse_args()
    _heading(_COLUMNS)
    try:
        totals = {target: tabulate(target, args) for target in args.targets}
    except CompileError as error:
        parser.error(f"a compiler does not run; name it with --clang or --ocloc ({error})")
    if not args.list:
        print()
        _heading(_TOTALS)
        for target, total in totals.items():
            _row(target, *total.cells())
    return int(any(total.bad for total in totals.values()))


if __name__ == "__main__":
    sys.exit(main())
