"""The ways in which a gap is filled."""
