"""The schedules that could serve a contraction, the likeliest first. tuning.py times a few."""

import functools
from collections.abc import Sequence

from opshim.impls.opencl.products.contraction import Form, Schedule, Tile, Triangle, ceil_div
from opshim.impls.opencl.runtime.platforms import Limits

# A triangular operand has zeros this far past the diagonal, so no larger tile may be used on it.
TRIANGLE_REACH = 128
THIN_ROWS = 4
_THIN_COLUMNS = 9  # the most that a work-item sums
_RESIDENT_ITEMS = 2048  # in one compute unit

BLOCKED = Tile("blocked", 64, 64, 64, 64, 64)
# Each tile with its rough speed, as a share of the best. A larger one loads less for each product.
TILES = {
    Tile("tiled", 256, 128, 8, 16, 8): 1.01,
    Tile("tiled", 128, 64, 16, 8, 8): 1.0,
    Tile("tiled", 64, 128, 16, 8, 8): 1.0,
    Tile("tiled", 128, 128, 8, 8, 8): 0.94,
    Tile("tiled", 64, 64, 16, 8, 4): 0.9,
    Tile("tiled", 32, 128, 16, 4, 8): 0.78,
    Tile("tiled", 32, 32, 16, 4, 4): 0.64,
}
_SPLITS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 16, 22, 32, 44, 64, 96, 128, 192, 256, 384, 512)
_MAX_PARTIAL = 1 << 25  # elements
# Costs, in the time that one compute unit takes for a multiplication.
_LAUNCH = 900_000
_ELEMENT = 60  # writing a partial sum and reading it back
_TILE_STEPS = 13  # filling the pipeline and storing the tile, as so many steps
_GATHER = 30  # finding an element of b in an image
_BUSY_ITEMS = 256  # a compute unit with fewer work-items waits for memory


def scratch_elements(limits: Limits) -> int:
    """How many elements a temporary may have. Larger batches are taken a part at a time."""
    return min(1 << 26, limits.memory_bytes // 128)


@functools.lru_cache(1024)
def candidates(work: Form, limits: Limits) -> Sequence[Schedule]:
    if limits.is_cpu:
        return [Schedule(BLOCKED, _filling(work, BLOCKED, 2 * limits.compute_units, 1024))]
    tiles = [tile for tile in TILES if _fits(tile, work, limits)]
    if not tiles or (work.m <= THIN_ROWS and work.triangle is Triangle.NONE):
        return [_thin(work, limits)]
    most = max(_most_splits(work, 64), 1)
    schedules = [Schedule(tile, splits) for tile in tiles for splits in _SPLITS if splits <= most]
    return sorted(schedules, key=lambda schedule: cost_of(work, schedule, limits))


def _fits(tile: Tile, work: Form, limits: Limits) -> bool:
    size = max(work.dtype.itemsize, 4)
    if size > 4 and tile.item_m * tile.item_n > 32:  # its sums would not fit the registers
        return False
    if work.triangle is not Triangle.NONE and max(tile.m, tile.n) > TRIANGLE_REACH:
        return False
    local_bytes = 2 * tile.k * (tile.m + tile.n + 8) * size
    return tile.items <= limits.max_group and local_bytes <= limits.local_bytes


def _thin(work: Form, limits: Limits) -> Schedule:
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
    groups = _RESIDENT_ITEMS // items * limits.compute_units
    return Schedule(tile, _filling(work, tile, groups, 32 * lanes))


def _filling(work: Form, tile: Tile, groups: int, shortest: int) -> int:
    """The splits that give the device this many work-groups."""
    return max(1, min(groups // tile.count(work), _most_splits(work, shortest), 1024))


def _most_splits(work: Form, shortest: int) -> int:
    if work.triangle is not Triangle.NONE:
        return 1
    return min(work.k // shortest, _MAX_PARTIAL // (work.batches * work.m * work.n))


def cost_of(work: Form, schedule: Schedule, limits: Limits) -> float:
    """An estimate of the time, fitted to measurements. Only its ratios mean anything."""
    tile, splits = schedule
    rounds = ceil_div(tile.count(work) * splits, limits.compute_units)
    steps = ceil_div(work.k, splits * tile.k) * tile.k + _TILE_STEPS
    busy = min(1.0, rounds * tile.items / _BUSY_ITEMS) ** (1 / 3)
    cost = rounds * tile.m * tile.n * steps / (TILES[tile] * busy)
    if work.gathers:
        cost *= 1 + _GATHER / tile.m
    if splits > 1:
        cells = work.batches * work.m * work.n
        cost += _LAUNCH + splits * cells * _ELEMENT / limits.compute_units
    return cost
