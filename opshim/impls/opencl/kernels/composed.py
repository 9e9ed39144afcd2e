"""Ops that torch composes of an allocation and a copy or a fill. As one plan they cost one call."""

from typing import Any

import torch
from torch import Tensor

from opshim._torch.arguments import WIDEST
from opshim._torch.dispatcher import DELEGATING, Kernel, composite_kernel
from opshim._torch.ops import Op
from opshim.impls.opencl.runtime.api import aten
from opshim.impls.opencl.runtime.replay import replayed

_OPS = (
    *(aten._to_copy.default, aten.clone.default, aten.repeat.default),
    *(aten.zeros_like.default, aten.ones_like.default, aten.new_zeros.default),
    *(aten.slice_backward.default, aten.select_backward.default),
)


def kernels() -> dict[str, Kernel]:
    """They are the embedded device's alone: another backend has these ops from torch."""
    return {op.name(): _planned(op) for op in _OPS}


def _planned(op: Op) -> Kernel:
    torchs: Any = composite_kernel(op, DELEGATING)
    planned = replayed(torchs)

    def run(x: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(x, Tensor):  # A number that torch had wrapped.
            x = torch.tensor(x, dtype=WIDEST[type(x)], device="cpu")
        if kwargs:
            kwargs.pop("non_blocking", None)  # Torch would ask for pinned memory.
            if (device := kwargs.get("device")) and device != x.device:
                return torchs(x, *args, **kwargs)
        if x.is_conj() or x.is_neg() or x._is_zerotensor():  # Plans do not tell these apart.
            return torchs(x, *args, **kwargs)
        return planned(x, *args, **kwargs)

    return run
