"""`verify=`: comparing what the device computes with the CPU's result."""
