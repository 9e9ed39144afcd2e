"""Printing a device's tensors without running kernels on it."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from opshim._base.patches import PERMANENT, around


def format_on_host(device_type: str) -> None:
    """Choose the number format on the CPU. On the device it would take a dozen kernels."""

    @around(PERMANENT, torch._tensor_str._Formatter, "__init__")
    def initialise(original: Any, self: Any, tensor: Tensor) -> None:
        original(self, tensor.detach().cpu() if tensor.device.type == device_type else tensor)


def print_without_float64(stack: ExitStack, device_type: str) -> None:
    """Torch picks a number format in float64, which is no gap of the model's."""

    @around(stack, torch._tensor_str, "tensor_totype")
    def widen(original: Any, tensor: Tensor) -> Tensor:
        return original(tensor.cpu() if tensor.device.type == device_type else tensor)
