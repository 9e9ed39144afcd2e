"""`opshim run --compile`: each model on the OpenCL device is compiled when it is first called."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import nn

from opshim._torch import dynamo
from opshim.devices.opencl import DEVICE_TYPE


def install(stack: ExitStack, device: torch.device) -> None:
    if device.type != DEVICE_TYPE:
        why = f"--compile needs the OpenCL device, so the script runs eagerly on {device}"
        return print(f"opshim: {why}", file=sys.stderr)
    # One for each class, because Dynamo keeps only a few graphs for one function.
    compiled: Callable[[type], Any] = cache(lambda kind: dynamo.module_caller(kind, "opshim"))

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not _is_worth_compiling(module):
            return dynamo.call_uncompiled(module, *args, **kwargs)
        return compiled(type(module))(module, *args, **kwargs)

    dynamo.compile_all_modules(stack, call)


def _is_worth_compiling(module: nn.Module) -> bool:
    weight = next(module.parameters(), None)
    if weight is None or weight.device.type != DEVICE_TYPE:
        return False
    # A single layer of torch's has nothing to fuse, and its wrappers call the model in turn.
    home = type(module).__module__
    is_wrapper = home.startswith(("torch.nn.parallel", "torch.distributed", "torch._dynamo"))
    is_layer = home.startswith("torch.") and next(module.children(), None) is None
    return not (is_wrapper or is_layer or isinstance(module, torch.jit.ScriptModule))
