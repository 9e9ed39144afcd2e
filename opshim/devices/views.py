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
    *(aten.unsqueeze.default, aten.squeeze.dim),
)


def kernels() -> dict[str, Kernel]:
    return {op.name(): _remembering(op) for op in _VIEWS}


def _remembering(op: Op) -> Kernel:
    torchs = composite_kernel(op) or cpu_kernel(op)
    known: BoundedDict[tuple[Any, ...]] = BoundedDict()
    takes_list = "List" in str(op._schema.arguments[-1 if op is aten.t.default else 1].type)
    in_inference_mode = torch.is_inference_mode_enabled

    def view(base: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # A view is an inference tensor if its base is one, and a new tensor if it is made so.
        if kwargs or base.is_inference() != in_inference_mode():
            return torchs(base, *args, **kwargs)
        key = base.shape, base.stride(), tuple(args[0]) if takes_list else args
        if geometry := known.get(key):
            return restrided(base, *geometry)
        result = torchs(base, *args)
        shift = result.storage_offset() - base.storage_offset()
        known.remember(key, (tuple(result.shape), result.stride(), shift))
        return result

    return view
