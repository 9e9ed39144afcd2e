"""AMD's and Intel's GPU compilers, which run without a GPU, and what they say of a program."""

import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from opshim.impls.opencl.runtime.compiler import own_options

_OPTIONS = ["-w", "-cl-fp32-correctly-rounded-divide-sqrt"]
_SECONDS = 300


class Usage(NamedTuple):
    kernel: str
    registers: int
    spilled: int  # bytes
    #: Instructions inside loops that spill or reload. None where the compiler does not say.
    in_loops: int | None
    note: str

    @property
    def spills_in_a_loop(self) -> bool:
        return bool(self.spilled if self.in_loops is None else self.in_loops)


class CompileError(Exception):
    """The message holds the compiler's output."""


def output_of(command: Sequence[str | Path]) -> str:
    try:
        done = subprocess.run(
            command, capture_output=True, encoding="utf-8", errors="replace", timeout=_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CompileError(str(error)) from error
    if done.returncode:
        raise CompileError(done.stderr + done.stdout)
    return done.stdout


def _options(source: Path) -> list[str]:
    return _OPTIONS + own_options(source.read_text(encoding="utf-8"))


def clang(command: Sequence[str], target: str, source: Path) -> list[Usage]:
    machine = ["-target", "amdgcn-amd-amdhsa", f"-mcpu={target}"]
    language = ["-x", "cl", "-cl-std=CL1.2", "-O3", *_options(source)]
    return list(read_assembly(output_of([*command, *machine, *language, "-S", "-o-", source])))


def read_assembly(text: str) -> Iterator[Usage]:
    """From the comments that LLVM puts in AMD's assembly."""
    for name in re.findall(r"\.amdhsa_kernel (\w+)", text):
        start = text.index(f"\n{name}:")
        body = text[start : text.index("\n", text.index("; Occupancy:", start))]
        said = {key: int(value) for key, value in re.findall(r"(?m)^; (\w+): (\d+)", body)}
        blocks = re.split(r"(?m)^(?:\.LBB\d+_\d+:|; %bb\.\d+:)", body)
        loops = (block for block in blocks if re.search(r"in Loop:|Loop Header", block))
        in_loops = sum(len(re.findall(r"Folded (?:Spill|Reload)", block)) for block in loops)
        note = f"{said['Occupancy']} waves"
        yield Usage(name, said["NumVgprs"], said["ScratchSize"], in_loops, note)


def ocloc(command: Sequence[str], target: str, source: Path) -> list[Usage]:
    with tempfile.TemporaryDirectory() as folder:
        files = ["-file", str(source), "-out_dir", folder, "-output", "a", "-output_no_suffix"]
        options = " ".join(_options(source))
        output_of([*command, "compile", *files, "-device", target, "-options", options])
        return list(read_ze_info((Path(folder) / "a.bin").read_text(encoding="latin-1")))


def read_ze_info(text: str) -> Iterator[Usage]:
    """From the YAML section of Intel's binary."""
    for name, body in re.findall(r"(?m)^  - name: +(\w+)\n((?:    .*\n)+)", text):
        said = {key: int(value) for key, value in re.findall(r"(\w+): +(\d+)\n", body)}
        if "simd_size" in said:
            note = f"SIMD{said['simd_size']}"
            yield Usage(name, said["grf_count"], said.get("spill_size", 0), None, note)
