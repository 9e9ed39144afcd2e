"""Which calls are alike enough that checking one of them does for all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opshim._torch.arguments import memory_id, tensors_in
from opshim._torch.ops import Op
from opshim._torch.schema import describe

# Kernels have fast paths for these. Other Scalars, such as a step size, change with every call.
_NOTABLE = frozenset({-2, -1, -0.5, 0, 0.5, 1, 2, 3, float("inf"), -float("inf")})


def signature(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """A hash of the op, its tensors' shapes, dtypes, layouts and aliasing, and its options."""
    schema = describe(op)
    given = schema.bind(args, kwargs)
    parts = (
        _part(given.get(a.name), "number" in a.type or "Tensor" in a.type or "float" in a.type)
        for a in schema.arguments
    )
    if not schema.written:
        return hash((op, *parts))
    # A kernel that is right on separate tensors may overwrite an input that is also its `out=`.
    memories = [memory_id(t) for t in tensors_in(given.values()) if t.layout is torch.strided]
    first: dict[int, int] = {}
    return hash((op, *parts, *(first.setdefault(memory, len(first)) for memory in memories)))


def _part(value: Any, is_data: bool) -> Any:
    if isinstance(value, Tensor):
        if value.layout is not torch.strided or value.is_nested:
            return value.dtype, value.layout
        shifted = value.storage_offset() != 0
        return value.dtype, value.shape, value.stride(), shifted, value.is_cpu, value.is_conj()
    if isinstance(value, list | tuple):
        return tuple(_part(item, is_data) for item in value)
    if isinstance(value, int | float):
        # As text, because hash(-1) == hash(-2).
        return type(value), str(value) if not is_data or value in _NOTABLE else value > 0
    return value if isinstance(value, str | torch.dtype | torch.memory_format) else type(value)
