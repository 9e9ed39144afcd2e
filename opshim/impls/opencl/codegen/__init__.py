"""Generates loops over named operands from C statements. It knows no op."""
