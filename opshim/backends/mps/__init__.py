"""Torch's backend for Apple GPUs."""

import platform

from opshim.backends.estimate import TORCHVISION_KERNELS
from opshim.backends.spec import BackendSpec


class Spec(BackendSpec):
    module = "torch"
    priority = 70
    maker = "Apple"
    tracker = "https://github.com/pytorch/pytorch/issues"
    # An emulated device reaches these aten ops, where torch sends MPS another way: to convolutions
    # and an LSTM of its own, and to a GRU made of plain ops.
    undeclared_kernels = (
        *("aten::convolution_overrideable", "aten::convolution_backward_overrideable"),
        *("aten::_thnn_fused_lstm_cell", "aten::_thnn_fused_lstm_cell_backward_impl"),
        *("aten::_thnn_fused_gru_cell", "aten::_thnn_fused_gru_cell_backward"),
        *TORCHVISION_KERNELS,
    )

    def is_available(self) -> bool:
        return self.package.backends.mps.is_available()

    def device_name(self) -> str:
        return self.package.backends.mps.get_name()

    def driver(self, index: int) -> str:
        # Metal's driver is a part of macOS, and the kernel's build names the family of the chip.
        return f"macOS {platform.mac_ver()[0]}, {platform.version()}"
