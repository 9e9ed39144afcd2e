"""Fused optimizer steps and gradient scaling.

The kernels skip a step when `found_inf` is set. Reading that flag would stall the device, so here
the step is computed and then kept or dropped.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opshim.impls.decompositions.common import INF, need, pick, widen
from opshim.impls.decompositions.registry import decomposes

Tensors = Sequence[Tensor]


class _Step:
    """What every fused step does to its gradients before, and to its state after."""

    def __init__(
        self,
        params: Tensors,
        maximize: bool,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
    ) -> None:
        need(all(p.is_floating_point() for p in params), "real floating-point parameters")
        self.maximize = maximize
        self.scale = None if grad_scale is None else grad_scale.reshape(())
        self.skip = None if found_inf is None else found_inf.reshape(()) == 1

    def gradient(self, stored: Tensor) -> Tensor:
        grad = widen(stored)
        if self.scale is not None:
            grad = grad / self.scale
            self.store(stored, grad)
        return -grad if self.maximize else grad

    def store(self, target: Tensor, value: Tensor) -> None:
        if self.skip is not None:
            value = torch.where(self.skip, target, value.to(target.dtype))
        target.copy_(value)


def _scalar(value: Tensor | float) -> Any:
    return value.reshape(()) if isinstance(value, Tensor) else value


def _bias_correction(beta: float, count: Tensor) -> Tensor:
    # 1 - beta ** count would lose four digits of a float32 at beta = 0.999.
    return -torch.expm1(count * (math.log(beta) if beta > 0 else -INF))


def _adam(
    decoupled: bool,
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    max_exp_avg_sqs: Tensors,
    state_steps: Tensors,
    *,
    lr: Tensor | float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    **scaling: Any,
) -> None:
    step, rate = _Step(params, **scaling), _scalar(lr)
    for i, stored in enumerate(params):
        param, grad = widen(stored), step.gradient(grads[i])
        if weight_decay and decoupled:
            param = param * (1 - rate * weight_decay)
        elif weight_decay:
            grad = grad.add(param, alpha=weight_decay)
        mean = widen(exp_avgs[i]).lerp(grad, 1 - beta1)
        square = (widen(exp_avg_sqs[i]) * beta2).addcmul(grad, grad, value=1 - beta2)
        step.store(exp_avgs[i], mean)
        step.store(exp_avg_sqs[i], square)
        if amsgrad:
            square = torch.maximum(widen(max_exp_avg_sqs[i]), square)
            step.store(max_exp_avg_sqs[i], square)
        count = state_steps[i].reshape(()).to(param.dtype)
        spread = square.sqrt() / _bias_correction(beta2, count).sqrt() + eps
        step.store(stored, param - mean * (rate / _bias_correction(beta1, count)) / spread)


decomposes("_fused_adam_", "_fused_adam_.tensor_lr")(partial(_adam, False))
decomposes("_fused_adamw_", "_fused_adamw_.tensor_lr")(partial(_adam, True))


@decomposes("_fused_sgd_", "_fused_sgd_.tensor_lr")
def fused_sgd(
    params: Tensors,
    grads: Tensors,
    momentum_buffer_list: Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: Tensor | float,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
    **scaling: Any,
) -> None:
    step = _Step(params, **scaling)
    for i, stored in enumerate(params):
        param, grad = widen(stored), step.gradient(grads[i])
        if weight_decay:
            grad = grad.add(param, alpha=weight_decay)
        if momentum:
            velocity = grad
            if not is_first_step:
                velocity = widen(momentum_buffer_list[i]) * momentum
                velocity = velocity.add(grad, alpha=1 - dampening)
            step.store(momentum_buffer_list[i], velocity)
            grad = grad.add(velocity, alpha=momentum) if nesterov else velocity
        step.store(stored, param - grad * _scalar(lr))


@decomposes("_fused_adagrad_", "_fused_adagrad_.tensor_lr")
def fused_adagrad(
    params: Tensors,
    grads: Tensors,
    state_sums: Tensors,
    state_steps: Tensors,
    *,
    lr: Tensor | float,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    **scaling: Any,
) -> None:
    step = _Step(params, **scaling)
    for i, stored in enumerate(params):
        param, grad = widen(stored), step.gradient(grads[i])
        if weight_decay:
            grad = grad.add(param, alpha=weight_decay)
        total = widen(state_sums[i]).addcmul(grad, grad)
        step.store(state_sums[i], total)
        rate = _scalar(lr) / (1 + (state_steps[i].reshape(()).to(param.dtype) - 1) * lr_decay)
        step.store(stored, param - grad * rate / (total.sqrt() + eps))


@decomposes("_amp_foreach_non_finite_check_and_unscale_")
def check_and_unscale(grads: Tensors, found_inf: Tensor, inv_scale: Tensor) -> None:
    need(all(grad.is_floating_point() for grad in grads), "real floating-point gradients")
    for grad in grads:
        wide = widen(grad)
        # Zero times a number is zero, and times anything else NaN, which no sum loses.
        probe = (wide * 0).sum()
        found_inf.copy_(pick(probe != 0, 1, found_inf))
        grad.copy_(wide * inv_scale.reshape(()))


@decomposes("_amp_update_scale_")
def update_scale(
    scale: Tensor,
    growth_tracker: Tensor,
    found_inf: Tensor,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
) -> Tensor:
    overflowed = found_inf.reshape(()) != 0
    streak = growth_tracker.reshape(()) + 1
    due = streak == growth_interval
    grown = scale * growth_factor
    grown = torch.where(due & (grown < INF), grown, scale)
    growth_tracker.copy_(pick(overflowed | due, 0, streak))
    return scale.copy_(torch.where(overflowed, scale * backoff_factor, grown))
