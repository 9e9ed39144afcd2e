"""Whether a result agrees with the CPU's."""
