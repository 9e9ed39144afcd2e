"""One OpenCL device: its queue, memory, programs and launch plans. It knows no op."""
