"""Clocks for work that a device runs asynchronously."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

_ROUNDS = 5


class Timing(NamedTuple):
    seconds: float
    host_seconds: float  # of those, the time until the call returned


def synchronize(device: torch.device) -> None:
    getattr(torch, device.type).synchronize()


def timed(work: Callable[[], object], device: torch.device, repeats: int = 1) -> Timing:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    returned = time.perf_counter()
    synchronize(device)
    return Timing((time.perf_counter() - start) / repeats, (returned - start) / repeats)


def steady(work: Callable[[], object], device: torch.device, seconds: float) -> Timing:
    """The median of some rounds of calls that take about `seconds` in all, after a warm-up."""
    timed(work, device, 3)
    # A full queue makes the host wait, so its own time shows only in a single call.
    singles = [timed(work, device) for _ in range(3)]
    repeats = max(round(seconds / _ROUNDS / min(singles).seconds), 1)
    rounds = [timed(work, device, repeats).seconds for _ in range(_ROUNDS)]
    return Timing(statistics.median(rounds), min(single.host_seconds for single in singles))
