"""Random ops that the CPU itself builds from `normal_`, so that a seed gives the same numbers."""

from typing import Any

import torch
from torch import Tensor

from opshim._torch.arguments import tensors_in
from opshim.impls.decompositions.common import need, need_all
from opshim.impls.decompositions.registry import decomposes


@decomposes("normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor")
def normal(mean: Any, std: Any = 1.0, *, generator: torch.Generator | None = None) -> Tensor:
    tensors = tensors_in((mean, std))
    like = torch.broadcast_tensors(*tensors)[0]
    need(all(x.is_floating_point() and x.dtype == like.dtype for x in tensors), "one real type")
    need(all(x.device == like.device for x in tensors), "one device")
    drawn = like.new_empty(like.shape)
    if not isinstance(std, Tensor):
        return drawn.normal_(0, std, generator=generator) + mean
    need_all(std >= 0, "no negative deviation")
    return drawn.normal_(generator=generator) * std + mean
