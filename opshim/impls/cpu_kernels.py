"""What computes an op on the CPU, for the ops that torch runs only on accelerators too."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from opshim._torch.dispatcher import DELEGATING, EXPLICIT, IMPLICIT, has_kernel
from opshim._torch.ops import Op
from opshim.errors import Declined
from opshim.impls import variants

aten = torch.ops.aten
Function = Callable[..., Any]


def _convolution_backward(grad: Tensor, input: Tensor, weight: Tensor, *rest: Any) -> Any:
    return aten.convolution_backward(grad, input, weight, [grad.shape[1]], *rest)


def _log_sigmoid_backward(grad: Tensor, input: Tensor, buffer: Tensor) -> Tensor:
    # What a device's forward leaves in the buffer is its own affair, and often nothing.
    return aten.log_sigmoid_backward(grad, input, aten.log_sigmoid_forward(input)[1])


_EQUIVALENTS: dict[str, Function] = {
    "aten::log_sigmoid_backward": _log_sigmoid_backward,
    "aten::convolution_overrideable": aten.convolution.default,
    "aten::convolution_backward_overrideable": _convolution_backward,
    # Their `out=` kernels warn about the 0-d tensor that torch itself hands a backend.
    "aten::mse_loss": aten.mse_loss.default,
    "aten::smooth_l1_loss": aten.smooth_l1_loss.default,
    # For a strided input, their `out=` kernels read the mean that they should write.
    "aten::native_batch_norm": aten.native_batch_norm.default,
    "aten::_native_batch_norm_legit": aten._native_batch_norm_legit.default,
    "aten::_native_batch_norm_legit.no_stats": aten._native_batch_norm_legit.no_stats,
}


@cache
def find(op: Op) -> Function:
    """A function with the op's signature for CPU tensors. It raises Declined if there is none."""
    name = op.name()
    if name in _EQUIVALENTS:
        return _EQUIVALENTS[name]
    functional = variants.functional_of(op)
    if functional is not None and functional.name() in _EQUIVALENTS:
        return variants.adapt(op, _EQUIVALENTS[functional.name()])
    if any(has_kernel(name, key) for key in ("CPU", EXPLICIT, DELEGATING, IMPLICIT)):
        return op

    def decomposed(*args: Any, **kwargs: Any) -> Any:
        from opshim.impls import decompositions

        for function in decompositions.find(op):
            try:
                return function(*args, **kwargs)
            except Declined:
                continue
        raise Declined("the CPU has no kernel for it either")

    return decomposed
