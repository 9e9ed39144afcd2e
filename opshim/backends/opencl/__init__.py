"""opshim's own OpenCL device."""

from opshim.backends.spec import BackendSpec


class Spec(BackendSpec):
    module = "opshim"
    device_code = 'opshim.device("opencl")'
    opencl_memory = True
