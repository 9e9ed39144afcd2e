"""What differs between families of GPUs, as data: tiles, compiler options and the cost model.

NVIDIA's figures were fitted to timings. The others follow from what each maker's compiler says of
registers and spills (`python -m benchmarks.opencl.compile`), so there the tuner trusts them less.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

#: m, n and k of a work-group's tile, then m and n of a work-item's.
TileSizes = tuple[int, int, int, int, int]


@dataclass(frozen=True, eq=False, repr=False)
class Family:
    name: str
    #: Each tile with its rough speed, as a share of the best. A larger one loads less.
    tiles: Mapping[TileSizes, float]
    #: Whether a guarded load reads a safe element and discards it, instead of branching.
    selects_loads: bool = False
    #: How many features fused attention stages at once, and the most whose sums fit the registers.
    attention_depth: int = 16
    attention_features: int = 64
    attention_options: str = ""
    #: A convolution's loop needs more registers than a product's: options that give it them, and
    #: the most elements of the operands that a work-item of it may fetch ahead.
    convolution_options: str = ""
    convolution_loads: int = 24
    #: The most elements, of all its operands, that a work-item of a fold has in registers.
    held_elements: int = 256

    #: How many of the driver's compute units share one local memory.
    units_per_core: int = 1
    #: Whether the driver refuses a buffer past the limit that it states.
    limits_buffers: bool = True
    #: Multiplications that the family's slowest core does in about a quarter of a second.
    core_effort: int = 1 << 32
    #: Steps that one work-item takes in about that time, if each of them waits for memory.
    longest_loop: int = 1 << 19

    # The cost model, in the time that one core takes for a multiplication.
    launch_cost: int = 900_000
    partial_cost: int = 60  # writing a partial sum and reading it back
    gather_cost: int = 30  # finding an element of b in an image
    tile_steps: int = 13  # filling the pipeline and storing the tile, as so many steps
    busy_items: int = 256  # a core with fewer work-items waits for memory
    resident_items: int = 2048

    #: The tuner tries schedules whose estimate is within this factor of the best.
    plausible: float = 2.0
    #: The seconds by which it may delay a run at once: enough for a few builds.
    allowance: float = 15.0

    def __repr__(self) -> str:
        return self.name


_SMALL_TILES = {(64, 64, 16, 8, 4): 0.9, (32, 128, 16, 4, 8): 0.78, (32, 32, 16, 4, 4): 0.64}
_WIDE_TILES = {(128, 64, 16, 8, 8): 1.0, (64, 128, 16, 8, 8): 1.0, (128, 128, 8, 8, 8): 0.94}

NVIDIA = Family(
    "NVIDIA",
    {(256, 128, 8, 16, 8): 1.01, **_WIDE_TILES, **_SMALL_TILES},
    attention_depth=32,
    attention_features=128,
    limits_buffers=False,  # it states a quarter of the memory, and gives all
    core_effort=1 << 35,
    plausible=1.3,
    allowance=6.0,
)
RDNA = Family("AMD RDNA", _WIDE_TILES | _SMALL_TILES, selects_loads=True, convolution_loads=20)
# A wide tile leaves room for one wave on each SIMD, so nothing runs while it waits for memory.
GCN = Family("AMD GCN", _SMALL_TILES, selects_loads=True)
# Intel's driver counts execution units, and its compiler takes seconds for a tile.
_INTEL = Family("Intel", _SMALL_TILES, units_per_core=16, resident_items=1024, allowance=30.0)
_MORE_REGISTERS = "-cl-intel-256-GRF-per-thread"  # from Arc on
XE = replace(
    _INTEL,
    name="Intel Xe",
    tiles=_SMALL_TILES | {(64, 64, 16, 4, 4): 0.7, (32, 32, 8, 4, 4): 0.55},
    attention_features=0,
    convolution_loads=8,
)
ARC = replace(
    _INTEL, name="Intel Arc", attention_options=_MORE_REGISTERS, convolution_options=_MORE_REGISTERS
)
XE2 = replace(ARC, name="Intel Xe2", units_per_core=8, held_elements=32)
OTHER = Family("other", _SMALL_TILES)
FAMILIES = (NVIDIA, RDNA, GCN, XE, ARC, XE2, OTHER)


def family_of(platform: str, vendor: str, name: str, extensions: frozenset[str]) -> Family:
    """A GPU's family. Mesa's drivers for NVIDIA and Intel have compilers of their own."""
    if platform.startswith("NVIDIA"):
        return NVIDIA
    if platform.startswith("Intel"):
        if "cl_intel_subgroup_2d_block_io" in extensions:
            return XE2
        return ARC if "cl_intel_subgroup_matrix_multiply_accumulate" in extensions else XE
    if vendor.startswith(("AMD", "Advanced Micro Devices")):
        return RDNA if re.search(r"gfx1\d{3}|navi", name, re.IGNORECASE) else GCN
    return OTHER
