"""Models from real libraries on the OpenCL device, beside CUDA eager."""
