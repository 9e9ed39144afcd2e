"""Whether a gap would be decomposed on a backend, told from its table alone.

The router finds out by trying. This answers without a device or arguments, from the ops that each
decomposition was seen to call on float32 samples (`leaves.json`).
"""

import functools
import json
from collections.abc import Callable
from pathlib import Path

from opshim._torch.ops import Op, lookup
from opshim.backends.live import delegate_of
from opshim.impls import variants

LEAVES = Path(__file__).with_name("leaves.json")


@functools.cache
def _leaves() -> dict[str, list[str]]:
    """For each op, one string of op names for each of its decompositions."""
    return json.loads(LEAVES.read_text(encoding="utf-8"))


def stays_on_device(op: Op, is_missing: Callable[[Op], bool]) -> bool:
    """Whether a decomposition of `op` needs only kernels that the backend has, or can decompose.

    `is_missing` says whether calling that very op finds no kernel, as `Backend.is_missing` does.
    A single call may still go to the CPU, for its dtype or its values.
    """
    settled: dict[str, bool] = {}

    def decomposable(op: Op) -> bool:
        name = (variants.functional_of(op) or op).name()
        name = name if name in _leaves() else op.name()
        if name not in settled:
            settled[name] = False  # A decomposition that comes back to its own op is no use.
            settled[name] = any(all(map(served, way.split())) for way in _leaves().get(name, ()))
        return settled[name]

    def served(name: str) -> bool:
        leaf = lookup(f"aten::{name}")
        if leaf is None:
            return False
        kernel = delegate_of(leaf) or leaf
        return not is_missing(kernel) or decomposable(kernel)

    return decomposable(op)
