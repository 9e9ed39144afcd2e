"""Runs the kernels for the tensors of other backends."""
