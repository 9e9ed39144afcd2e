"""One workload's figures on one device."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import workloads
from benchmarks.opencl.profiles import profile
from benchmarks.opencl.timing import steady, timed

_CHECKED_STEPS = 4


def first_step(name: str, device: torch.device, small: bool) -> dict[str, Any]:
    return {"first_step": timed(workloads.make_step(name, device, small), device).seconds}


def measure(name: str, device: torch.device, small: bool, profiled: bool) -> dict[str, Any]:
    module = getattr(torch, device.type)
    step = workloads.make_step(name, device, small)
    losses: list[float] = []
    seconds = [timed(lambda: losses.append(step().item()), device) for _ in range(_CHECKED_STEPS)]
    figures: dict[str, Any] = {"first_step": seconds[0].seconds, "losses": losses}
    if device.type != "cpu":
        module.reset_peak_memory_stats()
    figures |= steady(step, device, 2.0)._asdict()
    if device.type != "cpu":
        figures["peak_bytes"] = module.max_memory_allocated()
    if profiled:
        figures["profile"] = profile(step, device)

    model, inputs, targets = workloads.build(name, small)
    if device.type != "opencl":
        wide = [x.double() if x.is_floating_point() else x for x in (inputs, targets)]
        figures["exact"] = _gradients(copy.deepcopy(model).double(), *wide, device=device)
    return figures | {"values": _gradients(model, inputs, targets, device=device)}


def _gradients(model: nn.Module, *inputs: Tensor, device: torch.device) -> list[Tensor]:
    loss = model.to(device)(*(x.to(device) for x in inputs))
    return [grad.float().cpu() for grad in torch.autograd.grad(loss, list(model.parameters()))]
