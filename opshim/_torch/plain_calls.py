"""Calls that skip a layer of torch, for a caller who has made sure that its tensors are plain."""

from typing import Any

import torch

from opshim._torch.dispatcher import Kernel, _python_kernels
from opshim._torch.ops import Op
from opshim._torch.shortcuts import active_modes


def past_dispatcher(op: Op, key: str) -> Kernel:
    """Calls opshim's kernel for its own op, unless a mode or a guard must see the call.

    The tensors must be on that key's device, and need no gradient.
    """
    stack = _python_kernels.setdefault((op.name(), key), [])

    def call(*args: Any) -> Any:
        return stack[0][0](*args) if len(stack) == 1 and not active_modes() else op(*args)

    return call


def plain_apply(function: type[torch.autograd.Function]) -> Kernel:
    """`function.apply` without the Python that prepares for `torch.func`, which must be idle."""
    return super(torch.autograd.Function, function).apply  # type: ignore[arg-type,misc]
