"""The part of torch's decomposition table that can stand in for a kernel.

torch writes these for its compiler, which tolerates differences that opshim does not, and many
only call the same op again. So an entry is used only once it is listed here, and the shared test
then holds it to the CPU's results on every supported release of torch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from opshim._torch import decomp
from opshim._torch.arguments import tensors_in
from opshim._torch.ops import Op, overloads
from opshim._torch.schema import describe
from opshim.impls.decompositions.common import INF, floating, need_all, real

# A name without an overload covers all the functional ones.
_FOR_FLOATS = """
    _addmm_activation _log_softmax _log_softmax_backward_data _prelu_kernel _prelu_kernel_backward
    _softmax addcdiv addmm baddbmm batch_norm_backward binary_cross_entropy_backward col2im elu
    elu_backward embedding_dense_backward frac gelu gelu_backward glu glu_backward hardshrink
    hardsigmoid hardsigmoid_backward hardswish hardtanh_backward huber_loss huber_loss_backward
    im2col leaky_relu leaky_relu_backward log_sigmoid_backward log_sigmoid_forward logaddexp
    logaddexp2 mish mish_backward mse_loss mse_loss_backward native_batch_norm_backward
    native_dropout_backward native_group_norm_backward native_layer_norm native_layer_norm_backward
    nll_loss2d_backward nll_loss_backward renorm sigmoid_backward silu silu_backward smooth_l1_loss
    softplus softplus_backward softshrink tanh_backward threshold_backward
"""
_FOR_REAL_NUMBERS = """
    addcmul all aminmax any channel_shuffle clamp clamp_max clamp_min copysign.Tensor
    count_nonzero.dim_IntList hardtanh heaviside isnan linalg_vector_norm logical_and logical_not
    logical_or logical_xor logit mean.dim mvlgamma nan_to_num relu sgn sigmoid sinc special_entr
    special_xlog1py threshold tril triu xlogy.Tensor
"""
# These turn a NaN into a number, where the CPU passes it on.
_FOR_FINITE_FLOATS = "hardswish_backward logit_backward smooth_l1_loss_backward"


def _if_finite(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for x in tensors_in(args[1:]):
        need_all(x.abs() < INF, "finite numbers")
    return function(*args, **kwargs)


_GATES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_FOR_FINITE_FLOATS.split(), lambda each: floating(partial(_if_finite, each))),
    **dict.fromkeys(_FOR_FLOATS.split(), floating),
    **dict.fromkeys(_FOR_REAL_NUMBERS.split(), real),
}


def listed() -> list[Op]:
    """The ops that this release of torch has a listed decomposition of."""
    return [op for name in _GATES for op in overloads(f"aten::{name}") if find(op)]


def find(op: Op) -> Callable[..., Any] | None:
    """torch's decomposition of a functional op, if it is listed and this torch has it."""
    name = op.name().removeprefix("aten::")
    gate = _GATES.get(name) or _GATES.get(name.partition(".")[0])
    if gate is None or describe(op).is_mutable:
        return None
    function = decomp.torch_decomposition(op)
    return None if function is None else gate(function)
