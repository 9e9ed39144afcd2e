"""Runs a contraction with the schedule that is fastest on this device, which is kept on disk."""

import contextlib
import contextvars
import hashlib
import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from opshim._base.errors import Declined, InputError
from opshim._base.files import read_json, write_atomic
from opshim._base.logs import ignoring
from opshim.impls.opencl.products.contraction import (
    Contraction,
    Schedule,
    Tile,
    defines_for,
    prepare,
)
from opshim.impls.opencl.products.schedules import TILES, candidates, cost_of, thin
from opshim.impls.opencl.runtime.api import cache_directory, current, limits, shrinking
from opshim.impls.opencl.runtime.context import state
from opshim.impls.opencl.runtime.platforms import Limits
from opshim.impls.opencl.runtime.programs import read_sources

T = TypeVar("T")

_log = logging.getLogger(__name__)
_FORMAT = 1
_MAX_FILE = 1 << 22
# A smaller product takes about as long as its launch, whatever the tile.
_WORTH_TUNING = 1 << 26
_TILES_TRIED = 3
_SPLITS_TRIED = 3
# Below this many seconds, the clock shows the cost of launching and not that of the schedule.
_MEASURABLE = 8e-5
# Tuning may delay a run by its family's allowance at once, and by this share of its time later.
_REFILL = 0.1
_untuned = contextvars.ContextVar("untuned", default=False)


class Choices:
    """What was fastest on one device. A damaged or unwritable file only means tuning again."""

    def __init__(self, device: Limits) -> None:
        files = ("matrix", "window", "contraction", "tiled", "flash")
        kernels = read_sources(*(f"products/{name}.cl" for name in files))
        tiles = list(device.family.tiles)
        identity = repr((device.platform, device.name, device.driver, kernels, tiles))
        digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
        self.path = cache_directory() / f"tuning-{digest}.json"
        self.known = self._load()
        self.built: set[tuple[Any, ...]] = set()
        #: The times so far, of comparisons that the allowance cut short.
        self.unfinished: dict[str, dict[Schedule, float]] = {}
        self._most = self._allowance = device.family.allowance
        self._refilled = time.monotonic()

    def _load(self) -> dict[str, Any]:
        with ignoring(InputError):
            match read_json(self.path, _MAX_FILE):
                case {"format": version, "choices": dict(saved)} if version == _FORMAT:
                    return saved
        return {}

    def remember(self, key: str, choice: Any) -> None:
        # Another process may have added to the file since it was read.
        self.known = self._load() | self.known | {key: choice}
        with ignoring(InputError):
            write_atomic(self.path, json.dumps({"format": _FORMAT, "choices": self.known}))

    def spend(self, seconds: float = 0.0) -> bool:
        """Charges time to the allowance, and says whether any is left."""
        now = time.monotonic()
        earned = (now - self._refilled) * _REFILL
        self._allowance = min(self._allowance + earned, self._most) - seconds
        self._refilled = now
        return self._allowance > 0


_choices: dict[Limits, Choices] = {}


def choices() -> Choices:
    device = limits()
    if device not in _choices:
        _choices[device] = Choices(device)
    return _choices[device]


def may_tune(multiplications: int) -> bool:
    # Timings vary, and with them the order in which sums are rounded.
    return (
        multiplications >= _WORTH_TUNING
        and not _untuned.get()
        and not limits().is_cpu
        and not torch.are_deterministic_algorithms_enabled()
        and os.environ.get("OPSHIM_OPENCL_TUNE") != "0"
    )


@contextlib.contextmanager
def untuned() -> Iterator[None]:
    """Takes the cost model's first choice of portable kernel, so that no other is built."""
    token = _untuned.set(True)
    try:
        yield
    finally:
        _untuned.reset(token)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Keeps trial launches out of the plan that later calls replay."""
    recording, state.recording = state.recording, None
    try:
        yield
    finally:
        state.recording = recording


def run(work: Contraction) -> None:
    if not work.m * work.n * work.batches:
        return
    possible = candidates(work.form, limits())
    best = possible[0]
    if len(possible) > 1 and may_tune(work.multiplications):
        with unrecorded():
            best = _tuned(work, possible)
    # A driver may refuse a large tile, for want of registers.
    for schedule in _in_turn(best, possible):
        try:
            return prepare(work, schedule)()
        except Declined as declined:
            _log.debug("passing over %s: %s", schedule, declined)
    return _run_thin(work)


def _in_turn(best: Schedule, possible: Sequence[Schedule]) -> Iterator[Schedule]:
    yield best
    yield from (other for other in _shortlist(possible, len(TILES), 1) if other.tile != best.tile)


@shrinking
def _run_thin(work: Contraction) -> None:
    prepare(work, thin(work.form, limits()))()


def either(name: str, sizes: Sequence[int], first: Callable[[], T], second: Callable[[], T]) -> T:
    """Runs the faster of two ways to do the same work: the first, unless it is timed and loses."""
    with ignoring(Declined):
        if not may_tune(math.prod(sizes)) or _first_wins(f"{name} {_rough(sizes)}", first, second):
            return first()
    return second()


def _first_wins(key: str, first: Callable[[], object], second: Callable[[], object]) -> bool:
    known = choices()
    if key not in known.known:
        if not known.spend():
            return True
        with unrecorded():
            known.remember(key, seconds_of(first) <= seconds_of(second))
    return known.known[key] is not False


def _rough(sizes: Sequence[int]) -> list[int]:
    """Sizes within a factor of 1.2 share a key, so varying batches are not tuned for ever."""
    return [round(4 * math.log2(size)) for size in sizes]


def key_of(work: Contraction) -> str:
    sizes = _rough((work.m, work.n, work.k, work.batches))
    layout = [*map(int, (*work.a_access, *work.b_access)), work.c_width, int(work.triangle)]
    return f"{work.operands} {dict(work.defines)} {[*work.dtypes.values()]} {layout} {sizes}"


def _tuned(work: Contraction, possible: Sequence[Schedule]) -> Schedule:
    known, key = choices(), key_of(work)
    saved = known.known.get(key)
    for schedule in possible:
        if [*schedule.tile, schedule.splits] == saved:
            return schedule
    if key in known.unfinished and not known.spend():
        return _fastest(known.unfinished[key], possible)
    times = known.unfinished.setdefault(key, {})
    bound = limits().family.plausible * cost_of(work.form, possible[0], limits())
    plausible = [
        schedule for schedule in possible if cost_of(work.form, schedule, limits()) <= bound
    ]
    if _compare(work, _shortlist(plausible, _TILES_TRIED, _SPLITS_TRIED), times):
        best = _fastest(times, possible)
        known.remember(key, [*best.tile, best.splits])
        known.unfinished.pop(key, None)
    return _fastest(times, possible)


def _fastest(times: dict[Schedule, float], possible: Sequence[Schedule]) -> Schedule:
    return min(times, key=times.__getitem__, default=possible[0])


def _compare(work: Contraction, schedules: list[Schedule], times: dict[Schedule, float]) -> bool:
    """Times those that `times` lacks, while the allowance lasts. True if that settles it."""
    known = choices()
    for schedule in schedules:
        program = (work.operands, *defines_for(work, schedule.tile).items())
        # Building is the slow part, so programs at hand are tried even when time has run out.
        if schedule in times or (times and program not in known.built and not known.spend()):
            continue
        start = time.monotonic()
        try:
            seconds = seconds_of(prepare(work, schedule))
            known.built.add(program)
        except (Declined, torch.OutOfMemoryError) as error:
            _log.debug("cannot time %s: %s", schedule, error)
            seconds = math.inf
        times[schedule] = seconds
        if not known.spend(time.monotonic() - start) and 0.01 < seconds < math.inf:
            break
        if seconds < _MEASURABLE:
            return True
    return set(schedules) <= set(times) and min(times.values()) < math.inf


def _shortlist(possible: Sequence[Schedule], tiles: int, splits: int) -> list[Schedule]:
    """The first few schedules of each of the first few tiles."""
    by_tile: dict[Tile, list[Schedule]] = {}
    for schedule in possible:
        by_tile.setdefault(schedule.tile, []).append(schedule)
    return [schedule for same in list(by_tile.values())[:tiles] for schedule in same[:splits]]


def seconds_of(enqueue: Callable[[], object]) -> float:
    """The least time that some launches take, repeated to keep the device busy."""
    finish = current().wait

    def timed(repeats: int) -> float:
        finish()
        start = time.perf_counter()
        for _ in range(repeats):
            enqueue()
        finish()
        return (time.perf_counter() - start) / repeats

    timed(1)
    once = timed(1)
    if once > 0.01:
        return once
    repeats = min(max(int(0.002 / once), 2), 12)
    return min(timed(repeats), timed(repeats))
