"""Each maker's matrix units, as data. Only NVIDIA's figures were fitted to timings."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

import torch

from opshim.impls.opencl.runtime import vendors
from opshim.impls.opencl.runtime.platforms import Limits

#: How many 16-bit elements are loaded at once. Lines of an operand start at multiples of it.
CHUNK = 8
DTYPES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True, eq=False, repr=False)
class Units:
    name: str
    files: tuple[str, ...]  # they implement fragments.cl
    lanes: int
    #: Each tile with its rough speed, as a multiple of the best portable one's. A team makes
    #: item_m x item_n * lanes of it.
    tiles: Mapping[vendors.TileSizes, float]
    stages: int = 2  # the most slabs in local memory; more than two need asynchronous copies
    #: For each number of features that attention is built for, how many rows it takes at a time.
    walks: Mapping[int, int] = field(default_factory=dict)
    attention_teams: int = 4
    macros: Mapping[str, Any] = field(default_factory=dict)

    # The cost model's figures, as in vendors.Family.
    tile_steps: int = 100
    busy_items: int = 256
    gather_cost: int = 4

    def __repr__(self) -> str:
        return self.name

    def sources(self, loop: str) -> list[str]:
        names = ("fragments.cl", *self.files, loop)
        return [str(PurePath("products/units", name)) for name in names]

    def defines(self, dtype: torch.dtype) -> dict[str, Any]:
        return {"LANES": self.lanes, "BFLOAT": dtype is torch.bfloat16, **self.macros}


NVIDIA = Units(
    "NVIDIA",
    ("ptx.cl", "nvidia.cl"),
    lanes=32,
    tiles={(128, 128, 32, 64, 2): 8.0, (64, 64, 64, 32, 1): 5.8, (32, 128, 32, 32, 1): 4.8},
    stages=3,
    walks={32: 64, 64: 64, 128: 32},
)
RDNA3 = Units(
    "AMD RDNA 3",
    ("amd.cl", "plain.cl"),
    lanes=32,
    tiles={(128, 128, 32, 64, 1): 3.0, (64, 64, 32, 32, 1): 2.2},
    walks={32: 32, 64: 16},
    macros={"GENERATION": 11},
)
RDNA4 = replace(RDNA3, name="AMD RDNA 4", walks={32: 32, 64: 32}, macros={"GENERATION": 12})
_MORE_REGISTERS = {"BUILD_OPTIONS": "-cl-intel-256-GRF-per-thread"}
ARC = Units(
    "Intel Arc",
    ("intel.cl", "plain.cl"),
    lanes=8,
    tiles={(64, 64, 32, 16, 2): 3.0},
    macros=_MORE_REGISTERS,
)
XE2 = replace(
    ARC,
    name="Intel Xe2",
    lanes=16,
    tiles={(128, 128, 32, 32, 2): 4.0, (64, 64, 32, 32, 1): 3.0},
    walks={32: 32},
    attention_teams=8,
)
ALL = (NVIDIA, RDNA3, RDNA4, ARC, XE2)


def units_of(device: Limits) -> Units | None:
    """Those that the device may have. If it lacks them, their programs do not build."""
    if device.family is vendors.RDNA:
        found = re.search(r"gfx(1[12])\w\w", device.name)
        return {"11": RDNA3, "12": RDNA4}[found[1]] if found else None
    return {vendors.NVIDIA: NVIDIA, vendors.ARC: ARC, vendors.XE2: XE2}.get(device.family)
