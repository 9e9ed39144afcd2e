"""Printing a device's tensors without running kernels on it."""

from typing import Any

import torch
from torch import Tensor


def format_on_host(device_type: str) -> None:
    """Choose the number format on the CPU. On the device it would take a dozen kernels."""
    formatter: Any = torch._tensor_str._Formatter
    original = formatter.__init__

    def initialise(self: Any, tensor: Tensor) -> None:
        original(self, tensor.detach().cpu() if tensor.device.type == device_type else tensor)

    formatter.__init__ = initialise
