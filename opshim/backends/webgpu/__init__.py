"""torch-webgpu."""

from opshim.backends.spec import BackendSpec


class Spec(BackendSpec):
    module = "torch_webgpu"
    distribution = "torch-webgpu"
    priority = 40
    tracker = "https://github.com/jmaczan/torch-webgpu/issues"
    needs = "a Vulkan, Metal or DirectX 12 driver"
