"""The faulty kernel itself, and then a correction, where that costs far less than a decomposition.

Each is for the rules that name it as their `repair`. Any other rule still keeps it off the kernel.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opshim.backends.faults import repairing
from opshim.impls.decompositions.common import INF, aten, floating, need, pick, pointwise


@pointwise(2)
def _pow(base: Tensor, exponent: Tensor) -> Tensor:
    need(base.is_floating_point(), "floating-point numbers")
    with repairing("powers of zero"):
        powers = torch.pow(base, exponent)
    of_zero = pick(exponent == 0, 1, torch.full_like(exponent, INF))
    return torch.where((base == 0) & (exponent <= 0), of_zero, powers)


@floating
def _max_pool2d(x: Tensor, *window: Any) -> tuple[Tensor, Tensor]:
    """DirectML counts the indices through the whole batch, and takes no input without one."""
    with repairing("indices of the batch"):
        values, indices = aten.max_pool2d_with_indices(x if x.dim() > 3 else x[None], *window)
    indices = indices.remainder(indices.new_full((), x.shape[-2] * x.shape[-1]))
    return (values, indices) if x.dim() > 3 else (values[0].clone(), indices[0].clone())


BY_NAME: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("aten::pow.Scalar", "aten::pow.Tensor_Scalar"), _pow),
    "aten::pow.Tensor_Tensor": _pow,
    "aten::max_pool2d_with_indices": _max_pool2d,
}
