"""Views from remembered geometry.

Torch's kernel for `transpose` calls `as_strided`, which here is a Python kernel that calls torch's
again. Looking up what the same call gave before takes half as long.
"""

from typing import Any

import torch
from torch import Tensor

from opshim._base.bounded import BoundedDict
from opshim._torch.dispatcher import Kernel, composite_kernel, cpu_kernel
from opshim._torch.ops import Op
from opshim._torch.python_device import restrided

aten = torch.ops.aten
# Each reaches only elements of its input, so a remembered result is in bounds at any offset.
_VIEWS = (
    *(aten.view.default, aten._unsafe_view.default, aten.expand.default, aten.permute.default),
    *(aten.t.default, aten.transpose.int, aten.select.int, aten.slice.Tensor),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims),
)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)
_MOST_PARTS = 16


def kernels() -> dict[str, Kernel]:
    found = {op.name(): _remembering(op) for op in (*_VIEWS, *_SPLITS)}
    return found | {aten._reshape_alias.default.name(): _reshape_alias}


_torchs_reshape_alias = cpu_kernel(aten._reshape_alias.default)


def _reshape_alias(base: Tensor, size: list[int], stride: list[int]) -> Tensor:
    if base.is_inference() != torch.is_inference_mode_enabled() or len(size) != len(stride):
        return _torchs_reshape_alias(base, size, stride)
    return restrided(base, tuple(size), tuple(stride), 0)


def _remembering(op: Op) -> Kernel:
    torchs = composite_kernel(op) or cpu_kernel(op)
    known: BoundedDict[tuple[Any, ...]] = BoundedDict()
    takes_list = "List" in str(op._schema.arguments[-1 if op is aten.t.default else 1].type)
    in_inference_mode = torch.is_inference_mode_enabled
    is_split = op in _SPLITS

    def view(base: Tensor, *args: Any, **kwargs: Any) -> Any:
        # A view is an inference tensor if its base is one, and a new tensor if it is made so.
        if kwargs or base.is_inference() != in_inference_mode():
            return torchs(base, *args, **kwargs)
        key = base.shape, base.stride(), (tuple(args[0]), args[1:]) if takes_list else args
        if geometry := known.get(key):
            if is_split:
                return [restrided(base, *part) for part in geometry]
            return restrided(base, *geometry)
        result = torchs(base, *args)
        if not is_split:
            known.remember(key, _geometry(result, base))
        elif len(result) <= _MOST_PARTS:
            known.remember(key, tuple(_geometry(part, base) for part in result))
        return result

    return view


def _geometry(view: Tensor, base: Tensor) -> tuple[Any, ...]:
    return tuple(view.shape), view.stride(), view.storage_offset() - base.storage_offset()
