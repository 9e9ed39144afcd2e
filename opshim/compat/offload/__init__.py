"""Tensors that a device cannot hold, and that stay on the CPU for it."""
