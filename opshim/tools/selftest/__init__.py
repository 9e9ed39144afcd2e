"""`opshim selftest`: whether the OpenCL device gives right results on this GPU, and how fast."""
