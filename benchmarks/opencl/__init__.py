"""The OpenCL device beside CUDA eager or the CPU. `python -m benchmarks.opencl --help`."""
