"""torch-webgpu."""

from opshim.backends.spec import BackendSpec


class Spec(BackendSpec):
    module = "torch_webgpu"
    distribution = "torch-webgpu"
    priority = 40
    needs = "a Vulkan, Metal or DirectX 12 driver"
