"""The stack of torch function modes, which torch lets a mode leave only in order."""

import torch
import torch.utils._device
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

#: The mode behind `with torch.device(...)` and `torch.set_default_device`.
DeviceContext = torch.utils._device.DeviceContext


def is_active(mode: TorchFunctionMode) -> bool:
    return mode in _get_current_function_mode_stack()


def withdraw(mode: TorchFunctionMode) -> bool:
    """Take a mode off this thread's stack, wherever it stands. False if it is not there."""
    modes = _get_current_function_mode_stack()
    for _ in modes:
        torch._C._pop_torch_function_stack()
    for other in modes:
        if other is not mode:
            torch._C._push_on_torch_function_stack(other)
    return mode in modes
