"""The schedules that could serve a contraction, the likeliest first. tuning.py times a few."""

import functools
from collections.abc import Sequence

from opshim.impls.opencl.products.contraction import (
    Form,
    Schedule,
    Tile,
    Triangle,
    ceil_div,
    stages_of,
)
from opshim.impls.opencl.runtime.platforms import Limits
from opshim.impls.opencl.runtime.vendors import FAMILIES

# A triangular operand has zeros this far past the diagonal, so no larger tile may be used on it.
TRIANGLE_REACH = 128
THIN_ROWS = 4
_THIN_COLUMNS = 9  # the most that a work-item sums

BLOCKED = Tile("blocked", 64, 64, 64, 64, 64)
#: The tiles of all families.
TILES = [*dict.fromkeys(Tile("tiled", *sizes) for family in FAMILIES for sizes in family.tiles)]
_SPLITS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 16, 22, 32, 44, 64, 96, 128, 192, 256, 384, 512)
_MAX_PARTIAL = 1 << 25  # elements


def scratch_elements(limits: Limits) -> int:
    """How many elements a temporary may have. Larger batches are taken a part at a time."""
    return min(1 << 26, limits.memory_bytes // 128, limits.buffer_bytes // 16)


@functools.lru_cache(1024)
def candidates(work: Form, limits: Limits) -> Sequence[Schedule]:
    if units := work.units:
        offered = (Tile("units", *sizes) for sizes in units.tiles)
        tiles = [tile for tile in offered if stages_of(tile, units, limits.local_bytes) >= 2]
        # A narrow tile gains nothing on many rows, and trying it would cost a build.
        tiles = [tile for tile in tiles if tile.m >= 64 or work.m < 8 * tile.m]
        return _by_cost(work, [tile for tile in tiles if tile.items <= limits.max_group], limits)
    if limits.is_cpu:
        return [Schedule(BLOCKED, _filling(work, BLOCKED, 2 * limits.compute_units, 1024))]
    offered = (Tile("tiled", *sizes) for sizes in limits.family.tiles)
    tiles = [tile for tile in offered if _fits(tile, work, limits)]
    if not tiles or (work.m <= THIN_ROWS and work.triangle is Triangle.NONE):
        return [thin(work, limits)]
    return _by_cost(work, tiles, limits)


def _by_cost(work: Form, tiles: list[Tile], limits: Limits) -> list[Schedule]:
    most = max(_most_splits(work, 64), 1)
    schedules = [Schedule(tile, splits) for tile in tiles for splits in _SPLITS if splits <= most]
    # A launch can be cut between work-groups, but not within one.
    brief = [s for s in schedules if _effort(work, s) <= limits.family.core_effort]
    return sorted(brief or schedules, key=lambda schedule: cost_of(work, schedule, limits))


def _effort(work: Form, schedule: Schedule) -> int:
    return schedule.tile.m * schedule.tile.n * work.k // schedule.splits


def _fits(tile: Tile, work: Form, limits: Limits) -> bool:
    size = max(work.dtype.itemsize, 4)
    if size > 4 and tile.item_m * tile.item_n > 32:  # its sums would not fit the registers
        return False
    if work.gathers and tile.k * (tile.m + tile.n) > tile.items * limits.family.convolution_loads:
        return False
    if work.triangle is not Triangle.NONE and max(tile.m, tile.n) > TRIANGLE_REACH:
        return False
    local_bytes = 2 * tile.k * (tile.m + tile.n + 8) * size
    return tile.items <= limits.max_group and local_bytes <= limits.local_bytes


def thin(work: Form, limits: Limits) -> Schedule:
    """The schedule that needs least of a GPU, and suits a product of few rows."""
    items = min(128, limits.group)
    lanes = min(32, items) if work.b_along_k and work.k >= 32 else 1
    rows, columns = 1 if work.m == 1 else 4, 1
    # Finding a step in an image costs more than its product, so several columns share that work.
    if work.gathers and lanes == 1:
        columns = 4
    elif work.gathers:
        items = lanes = min(64, items)
        columns = ceil_div(work.n, ceil_div(work.n, _THIN_COLUMNS))
    elif work.n == 1 and lanes > 1:
        lanes = items
    tile = Tile("thin", rows, items // lanes * columns, lanes, rows, columns)
    groups = limits.family.resident_items // items * limits.compute_units
    return Schedule(tile, _filling(work, tile, groups, 32 * lanes))


def _filling(work: Form, tile: Tile, groups: int, shortest: int) -> int:
    """The splits that give the device this many work-groups."""
    return max(1, min(groups // tile.count(work), _most_splits(work, shortest), 1024))


def _most_splits(work: Form, shortest: int) -> int:
    if work.triangle is not Triangle.NONE:
        return 1
    return min(work.k // shortest, _MAX_PARTIAL // (work.batches * work.m * work.n))


def cost_of(work: Form, schedule: Schedule, limits: Limits) -> float:
    """An estimate of the time. Only its ratios mean anything."""
    (tile, splits), family = schedule, limits.family
    maker = work.units or family
    rounds = ceil_div(tile.count(work) * splits, limits.compute_units)
    steps = ceil_div(work.k, splits * tile.k) * tile.k + maker.tile_steps
    busy = min(1.0, rounds * tile.items / maker.busy_items) ** (1 / 3)
    cost = rounds * tile.m * tile.n * steps / (maker.tiles[tile[1:]] * busy)
    if work.gathers:
        cost *= 1 + maker.gather_cost / tile.m
    if splits > 1:
        cells = work.batches * work.m * work.n
        cost += family.launch_cost + splits * cells * family.partial_cost / limits.compute_units
    return cost
