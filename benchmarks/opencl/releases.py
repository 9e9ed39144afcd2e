"""Times the workloads' steps on the OpenCL device beside those of another checkout of opshim.

Each version has a process and empty caches, and tunes its kernels while the other waits. Then they
take turns. The exit status is 1 if their first losses differ.
"""

import argparse
import math
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import torch

from benchmarks import workloads
from benchmarks.opencl import results, worker
from benchmarks.opencl.timing import steady, timed

_HERE = Path(__file__).resolve().parents[2]
# Programs are built in the background, and a step is tuned only once they are there.
_WARM_UPS = 12
_SECONDS_A_TURN = 0.4
_steps: list[tuple[Callable[[], torch.Tensor], torch.device]] = []
_patch = ExitStack()


def _start(checkout: Path, cache: str, name: str, small: bool) -> float:
    """Opens that version in this process, and returns the first loss."""
    worker.keep_caches_in(cache)
    sys.path.insert(0, str(checkout))
    import opshim

    device = opshim.device("opencl")
    _patch.enter_context(opshim.patch(trace=False, report=False))
    step = workloads.make_step(name, device, small)
    _steps.append((step, device))
    loss = step().item()
    for _ in range(_WARM_UPS):
        timed(step, device)
    return loss


def _turn() -> float:
    return steady(*_steps[0], _SECONDS_A_TURN).seconds


def _compare(name: str, other: Path, rounds: int, small: bool) -> tuple[list[str], bool]:
    """A row of the table, and whether the losses agree."""
    with ExitStack() as stack:
        pools, losses = [], []
        for checkout in (_HERE, other):
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            pools.append(pool := stack.enter_context(ProcessPoolExecutor(1, worker.context())))
            losses.append(pool.submit(_start, checkout, cache, name, small).result())
        turns = [[pool.submit(_turn).result() for pool in pools] for _ in range(rounds)]
    ratios = sorted(ours / theirs for ours, theirs in turns)
    times = [f"{statistics.median(each) * 1e3:.1f}" for each in zip(*turns, strict=True)]
    row = [
        name,
        *times,
        f"{statistics.median(ratios):.3f}×",
        f"{ratios[0]:.2f} to {ratios[-1]:.2f}",
    ]
    return row, math.isclose(losses[0], losses[1], rel_tol=1e-4)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.opencl.releases", description=__doc__)
    parser.add_argument("checkout", type=Path, help="the folder that holds the other `opshim`")
    parser.add_argument("--only", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument("--rounds", type=int, default=7, help="turns that each version takes")
    parser.add_argument("--small", action="store_true", help="use the sizes for a CPU")
    options = parser.parse_args()
    if not (options.checkout / "opshim" / "__init__.py").is_file():
        parser.error(f"{options.checkout} holds no package opshim")
    sys.stdout.reconfigure(errors="replace")  # an old Windows console lacks some of the signs
    other = options.checkout.resolve()
    found = [_compare(name, other, options.rounds, options.small) for name in options.only]
    head = ["Step", "This one, ms", "The other, ms", "Ratio", "Its range"]
    print(results.table(head, [row for row, _ in found]))
    wrong = [f"WRONG: the losses of {row[0]} differ" for row, agree in found if not agree]
    print(*wrong, sep="\n")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
