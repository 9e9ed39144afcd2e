"""Products, convolutions and attention of 16-bit floats on a GPU's matrix units."""
