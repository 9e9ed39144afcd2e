"""Activations and elementwise losses. In a backward formula, `a` is the incoming gradient."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opshim.impls.opencl.codegen.elementwise import elementwise, promote
from opshim.impls.opencl.kernels._checks import expect
from opshim.impls.opencl.kernels.formulas import define, unless
from opshim.impls.opencl.runtime.api import Declined, aten, empty, kernel
from opshim.impls.opencl.runtime.layout import broadcast_shape
from opshim.impls.shapes import reduce_loss

define("relu", "maximum(a, 0)", "maximum(a, 0)")
define("threshold", "a <= b ? c : a", "a <= b ? c : a")
define("threshold_backward", "b <= c ? 0 : a", "b <= c ? 0 : a")
define("sigmoid_backward", "a * (1 - b) * b")
define("tanh_backward", "a * (1 - b * b)")
define("silu", "a / (1 + exp(-a))")
define("silu_backward", "a * sigmoid(b) * (1 + b * (1 - sigmoid(b)))")
define("mish", "a * tanh(log1p(exp(a)))")
define("mish_backward", "a * mish_slope(b)")
define("leaky_relu", "a > 0 ? a : a * b")
define("elu", "a > 0 ? a * c : expm1(a * d) * b * c")
define("celu", lambda x, alpha: unless(alpha == 0, "a > 0 ? a : expm1(a / b) * b"))
define("hardtanh", "minimum(maximum(a, b), c)")
define("hardtanh_backward", "b <= c || b >= d ? 0 : a")
define("hardsigmoid", "minimum(maximum(a + 3, 0), 6) / 6")
define("hardsigmoid_backward", "b > -3 && b < 3 ? a / 6 : 0")
define("hardswish", "a * minimum(maximum(a + 3, 0), 6) / 6")
define("hardswish_backward", "b <= -3 ? 0 : b < 3 ? a * (b / 3 + 0.5f) : a")
define("hardshrink", "a >= -b && a <= b ? 0 : a")
define("softshrink", lambda x, width: unless(width < 0, "a > b ? a - b : a < -b ? a + b : a * 0"))
define("hardshrink_backward softshrink_backward", "b >= -c && b <= c ? 0 : a")
define("softplus", "a * b > c ? a : log1p(exp(a * b)) / b")
define("softplus_backward", "b * c > d ? a : a * sigmoid(b * c)")
define("_prelu_kernel", "a > 0 ? a : a * b")


def _by_approximation(exact: str, tanh: str, *args: Any) -> str:
    return unless(args[-1] not in ("none", "tanh"), tanh if args[-1] == "tanh" else exact)


define(
    "gelu",
    partial(
        _by_approximation,
        "0.5f * a * (1 + erf(a * LIT(0.7071067811865476)))",
        "0.5f * a * (1 + tanh(gelu_tanh_inner(a)))",
    ),
)
define("gelu_backward", partial(_by_approximation, "a * gelu_slope(b)", "a * gelu_tanh_slope(b)"))
define(
    "leaky_relu_backward",
    lambda grad, x, slope, is_result: unless(is_result and slope < 0, "b > 0 ? a : a * c"),
)


def _elu_backward(
    grad: Tensor, alpha: float, scale: float, inner: float, is_result: bool, x: Tensor
) -> str:
    slope = "d * (f + b * c)" if is_result else "d * b * c * exp(f * d)"
    return unless(is_result and alpha < 0, f"f <= 0 ? a * {slope} : a * c")


define("elu_backward", _elu_backward)


def _floats(expression: str, **inputs: Any) -> Tensor:
    if not promote(v for v in inputs.values() if isinstance(v, Tensor)).is_floating_point:
        raise Declined("the op takes floating-point tensors")
    return elementwise(expression, inputs)


@kernel(aten._prelu_kernel_backward.default)
def prelu_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    inputs = {"g": grad, "x": x, "w": weight}
    return _floats("x > 0 ? g : g * w", **inputs), _floats("x > 0 ? 0 : g * x", **inputs)


@kernel(aten.log_sigmoid_forward.default)
def log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    # The second result is scratch space for the CPU's backward kernel, should that be used.
    x = x.contiguous()
    return _floats("minimum(x, 0) - log1p(exp(-fabs(x)))", x=x), _floats("exp(-fabs(x))", x=x)


@kernel(aten.log_sigmoid_backward.default)
def log_sigmoid_backward(grad: Tensor, x: Tensor, scratch: Tensor) -> Tensor:
    return _floats("g * sigmoid(-x)", g=grad, x=x)


def _halves(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    expect(x.dim() and x.shape[dim] % 2 == 0, "a dimension of even size")
    return x.tensor_split(2, dim)


@kernel(aten.glu.default)
def glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = _halves(x, dim)
    return _floats("v * sigmoid(s)", v=value, s=gate)


@kernel(aten.glu_backward.default)
def glu_backward(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    result = empty(x.shape, x.dtype)
    (value, gate), (to_value, to_gate) = _halves(x, dim), _halves(result, dim)
    elementwise("v * sigmoid(s)", {"v": grad, "s": gate}, out=to_value)
    inputs = {"g": grad, "v": value, "s": gate}
    elementwise("(1 - sigmoid(s)) * sigmoid(s) * v * g", inputs, out=to_gate)
    return result


_MEAN = 1


def _loss(expression: str, reduction: int, **inputs: Any) -> Tensor:
    return reduce_loss(_floats(expression, **inputs), reduction)


def _loss_backward(slope: str, grad: Tensor, reduction: int, x: Tensor, **inputs: Any) -> Tensor:
    inputs.update(g=grad, x=x, share=1 / max(x.numel(), 1) if reduction == _MEAN else 1.0)
    tensors = [v for v in inputs.values() if isinstance(v, Tensor)]
    out = empty(broadcast_shape(tensors), x.dtype)
    return elementwise(f"({slope}) * share * g", inputs, out=out)


@kernel(aten.mse_loss.default)
def mse_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    return _loss("(x - t) * (x - t)", reduction, x=x, t=target)


@kernel(aten.mse_loss_backward.default)
def mse_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _loss_backward("2 * (x - t)", grad, reduction, x, t=target)


@kernel(aten.smooth_l1_loss.default)
def smooth_l1_loss(x: Tensor, target: Tensor, reduction: int = _MEAN, beta: float = 1.0) -> Tensor:
    loss = "fabs(x - t) < w ? 0.5f * (x - t) * (x - t) / w : fabs(x - t) - 0.5f * w"
    return _loss(unless(beta < 0, loss), reduction, x=x, t=target, w=beta)


@kernel(aten.smooth_l1_loss_backward.default)
def smooth_l1_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> Tensor:
    slope = "x - t <= -w ? -1 : x - t >= w ? 1 : (x - t) / w"
    return _loss_backward(slope, grad, reduction, x, t=target, w=beta)


@kernel(aten.huber_loss.default)
def huber_loss(x: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1.0) -> Tensor:
    loss = "fabs(x - t) < w ? 0.5f * (x - t) * (x - t) : w * (fabs(x - t) - 0.5f * w)"
    return _loss(unless(delta <= 0, loss), reduction, x=x, t=target, w=delta)


@kernel(aten.huber_loss_backward.default)
def huber_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float
) -> Tensor:
    return _loss_backward("minimum(maximum(x - t, -w), w)", grad, reduction, x, t=target, w=delta)


@kernel(aten.binary_cross_entropy.default)
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    expect(x.shape == target.shape and x.dtype == target.dtype, "a target like the input")
    expect(x.is_floating_point(), "floating-point input")
    losses = elementwise(
        "CHECK(x >= 0 && x <= 1 && t >= 0 && t <= 1) * w"
        " * ((t - 1) * maximum(log1p(-x), -100) - t * maximum(log(x), -100))",
        {"x": x, "t": target, "w": 1.0 if weight is None else weight},
        out=empty(x.shape, x.dtype),
        error="all elements of binary_cross_entropy's input and target should be between 0 and 1",
    )
    return reduce_loss(losses, reduction)


@kernel(aten.binary_cross_entropy_backward.default)
def binary_cross_entropy_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    slope = "w * (x - t) / maximum((1 - x) * x, LIT(1.0e-12))"
    return _loss_backward(slope, grad, reduction, x, t=target, w=1.0 if weight is None else weight)


@kernel(aten.native_dropout_backward.default)
def native_dropout_backward(grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    expect(mask.dtype is torch.bool, "a mask of bools")
    return _floats("g * m * s", g=grad, m=mask, s=scale)
