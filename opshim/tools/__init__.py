"""The work behind `explain`, `ops`, `diff` and `doctor`."""
