"""Running a call on host copies of its tensors."""
