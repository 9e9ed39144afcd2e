"""Torch's CUDA backend."""

import ctypes
import sys
from typing import Any

from opshim.backends.estimate import TORCHVISION_KERNELS
from opshim.backends.spec import BackendSpec


class Spec(BackendSpec):
    module = "torch"
    priority = 50
    served_by_gloo = True
    maker = "NVIDIA"
    tracker = "https://github.com/pytorch/pytorch/issues"
    undeclared_kernels = (*TORCHVISION_KERNELS, "torchvision::_deform_conv2d_backward")

    def driver(self, index: int) -> str:
        # Torch knows only the version of CUDA's interface, which many driver releases share.
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
        torch, version = self.package, ctypes.create_string_buffer(80)
        try:
            if status := nvml.nvmlInit_v2() or nvml.nvmlSystemGetDriverVersion(version, 80):
                raise OSError(f"NVML answered with status {status}")
        finally:
            nvml.nvmlShutdown()
        libraries = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        return f"{torch.cuda.get_device_name(index)}, driver {version.value.decode()}, {libraries}"

    def switches(self) -> tuple[Any, ...]:
        matmul, cudnn = self.package.backends.cuda.matmul, self.package.backends.cudnn
        return (
            *(cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
            matmul.allow_fp16_reduced_precision_reduction,
            matmul.allow_bf16_reduced_precision_reduction,
            getattr(matmul, "allow_fp16_accumulation", None),
        )
