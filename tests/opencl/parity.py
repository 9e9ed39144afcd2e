"""Compares a function's results and gradients on the OpenCL device with the CPU's.

Nothing here runs under `patch()`, so a call that no kernel serves fails instead of falling back.
"""

import contextlib
import dataclasses
import math

import pytest
import torch

from opshim.compare.closeness import difference
from opshim.impls.opencl.codegen import operands
from opshim.impls.opencl.runtime import api


def normal(*shape, dtype=torch.float32):
    return lambda: torch.randn(shape).to(dtype)


def below(limit, *shape, low=0, dtype=torch.int64):
    return lambda: torch.randint(low, limit, shape).to(dtype)


def mask(*shape):
    return lambda: torch.rand(shape) < 0.4


def special(*shape):
    """Numbers among which about one in eight is NaN or infinite."""

    def make():
        odd = torch.tensor([math.nan, math.inf, -math.inf])[torch.randint(3, shape)]
        return torch.where(torch.rand(shape) < 0.125, odd, torch.randn(shape))

    return make


def cases(**named):
    """Parametrises a test by `name=(function, *makers of its inputs)`."""
    return pytest.mark.parametrize("case", named.values(), ids=named)


def _outcome(function, inputs, device, grad, double=False):
    inputs = [x.double() if double and x.is_floating_point() else x for x in inputs]
    inputs = [
        x.to(device, copy=True).requires_grad_(grad and x.is_floating_point()) for x in inputs
    ]
    results = function(*inputs)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    if outputs := [y for y in results if y.requires_grad]:
        generator = torch.Generator().manual_seed(1)
        weights = [torch.randint(-16, 17, y.shape, generator=generator) / 8 for y in outputs]
        weights = [w.to(y.dtype).to(device) for w, y in zip(weights, outputs, strict=True)]
        leaves = [x for x in inputs if x.requires_grad]
        results += torch.autograd.grad(outputs, leaves, weights)
    return [(f"result {i}", y.detach().cpu()) for i, y in enumerate(results)]


def check(device, function, *makers, grad=True):
    """Each round has other numbers. The second records launch plans, and the third replays them."""
    simulated = api.limits().platform == "Oclgrind"  # slow, and a replay makes the same accesses
    for seed in range(1 if simulated else 3):
        torch.manual_seed(seed)
        inputs = [make() for make in makers]
        problem = difference(
            _outcome(function, inputs, device, grad),
            _outcome(function, inputs, "cpu", grad),
            lambda inputs=inputs: _outcome(function, inputs, "cpu", grad, double=True),
        )
        assert problem is None, problem


@contextlib.contextmanager
def as_on_a_gpu():
    """Takes a GPU's paths on any device: shared rows, vectors, sorted scatters, small tables."""
    runtime = api.current()
    limits = dataclasses.replace(runtime.limits, is_cpu=False, group=64, compute_units=4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "limits", limits)
        patch.setattr(operands, "LARGE_ON_A_GPU", 1 << 9)
        api.forget_plans()
        try:
            yield
        finally:
            api.forget_plans()
