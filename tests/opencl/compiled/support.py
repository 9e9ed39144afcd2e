"""Compares compiled code with eager code on the device, call by call and from one seed."""

import copy

import torch
from torch.utils._pytree import tree_leaves

from opshim.impls.opencl.runtime import api

#: The first call is recorded. The others are replayed, and with other values.
CALLS = 3


def launches_of(function, *args):
    before = api.current().launches
    return function(*args), api.current().launches - before


def observed(function, inputs, seed, module=None):
    """The results, the gradients, all that may have been written, and the generator's state."""
    inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    state = [*inputs, *([*module.parameters(), *module.buffers()] if module else [])]
    torch.manual_seed(seed)
    results = [x for x in tree_leaves(function(*inputs)) if isinstance(x, torch.Tensor)]
    tracked, gradients = [x for x in results if x.requires_grad], ()
    if tracked:
        leaves = [x for x in state if x.requires_grad]
        weights = [torch.randn(x.shape, dtype=x.dtype).to(x.device) for x in tracked]
        gradients = torch.autograd.grad(tracked, leaves, weights, allow_unused=True)
    found = [x.detach().cpu() for x in (*results, *gradients, *state) if x is not None]
    return [*found, torch.get_rng_state()]


def assert_as_eager(device, function, *makers, calls=CALLS, **options):
    """Returns the launches of the last call, compiled and eager."""
    is_module = isinstance(function, torch.nn.Module)
    sides = [copy.deepcopy(function).to(device) if is_module else function for _ in range(2)]
    runs = torch.compile(sides[0], **options), sides[1]
    for seed in range(calls):
        torch.manual_seed(seed)
        inputs = [
            (x := make()).detach().to(device).requires_grad_(x.requires_grad) for make in makers
        ]
        (found, compiled), (expected, eager) = (
            launches_of(observed, run, inputs, seed, side if is_module else None)
            for run, side in zip(runs, sides, strict=True)
        )
        torch.testing.assert_close(found, expected, equal_nan=True)
    return compiled, eager


def normal(*shape, grad=True, dtype=torch.float32):
    return lambda: torch.randn(shape).to(dtype).requires_grad_(grad)


def below(limit, *shape):
    return lambda: torch.randint(limit, shape)
