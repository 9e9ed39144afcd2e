"""pytorch_dlprim."""

from opshim.backends.spec import BackendSpec


class Spec(BackendSpec):
    module = "pytorch_ocl"
    priority = 30
    tracker = "https://github.com/artyom-beilis/pytorch_dlprim/issues"
    device_code = '"ocl:0"'
    needs = "an OpenCL driver"
    opencl_memory = True
