"""Telling whoever waits at a terminal that the time goes into building kernels."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

# Seconds of building before the first line, and between the later ones.
_FIRST, _BETWEEN = 2.0, 5.0


class BuildProgress:
    """Writes whole lines, so that it does not fight with the script's own progress bar."""

    def __init__(self) -> None:
        self._built, self._seconds, self._due = 0, 0.0, _FIRST

    @contextmanager
    def building(self) -> Iterator[None]:
        started = perf_counter()
        yield
        self._built += 1
        self._seconds += perf_counter() - started
        if self._seconds >= self._due and _is_watched():
            why = ". Later steps and runs reuse them" if self._due == _FIRST else ""
            self._due = self._seconds + _BETWEEN
            done = f"{self._built} so far, in {self._seconds:.0f} s"
            print(f"opshim: building OpenCL kernels: {done}{why}", file=sys.stderr, flush=True)


def _is_watched() -> bool:
    return sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)


builds = BuildProgress()
