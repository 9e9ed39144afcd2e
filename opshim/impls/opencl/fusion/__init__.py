"""Fusion: turns the recorded launches of a compiled graph into fewer that do the same.

It works on the loops that the eager kernels gave to the loop generator, so a fused kernel has their
very formulas. A view is only strides by then, and costs nothing.
"""
