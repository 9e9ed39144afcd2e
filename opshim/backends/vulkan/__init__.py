"""torchvulkan."""

from opshim.backends.spec import BackendSpec


class Spec(BackendSpec):
    module = "torchvulkan"
    priority = 20
    tracker = "https://github.com/zainsharief/torchvulkan/issues"
    needs = "a Vulkan driver (with no GPU, Mesa's lavapipe)"

    def driver(self, index: int) -> str:
        found = self.package.get_device_properties(index)
        return f"{found.name} ({found.vendor_id}:{found.device_id}), driver {found.driver_version}"
