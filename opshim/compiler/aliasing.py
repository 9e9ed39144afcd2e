"""A graph that writes to an input must run eagerly when another input shares that memory.

The functional graph would read the other input's old values, and Dynamo has no guard for that.
Where AOTAutograd does see the overlap, it gets some views and gradients wrong.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opshim._torch.strides import overlapping

Run = Callable[..., Any]


def guarded(compiled: Run | None, eager: Run, written: Sequence[int]) -> Run:
    """`written` are the positions of the inputs that it writes."""

    def run(*inputs: Any) -> Any:
        if compiled is not None and not _overlap(inputs, written):
            return compiled(*inputs)
        warnings.warn(
            "torch.compile runs a graph eagerly, because it writes to an input that shares "
            "memory with another.",
            stacklevel=3,
        )
        return eager(*inputs)

    return run if written or compiled is None else compiled


def _overlap(inputs: Sequence[Any], written: Sequence[int]) -> bool:
    dense = [x for x in inputs if isinstance(x, Tensor) and x.layout is torch.strided]
    storages = [*map(Tensor.untyped_storage, dense)]
    if len(set(map(id, storages))) == len(storages):
        return False
    for target in (inputs[position] for position in written):
        memory = target.untyped_storage()
        sharing = [x for x, storage in zip(dense, storages, strict=True) if storage is memory]
        if any(x is target for run in overlapping(sharing) for x in run):
            return True
    return False
