"""Torch's backend for Intel GPUs."""

from typing import Any

from opshim.backends.spec import BackendSpec


class Spec(BackendSpec):
    module = "torch"
    priority = 60
    maker = "Intel"
    tracker = "https://github.com/intel/torch-xpu-ops/issues"

    def driver(self, index: int) -> str:
        found = self.package.xpu.get_device_properties(index)
        return f"{found.name}, driver {found.driver_version}"

    def switches(self) -> tuple[Any, ...]:
        return (getattr(self.package.backends.mkldnn, "allow_tf32", None),)
