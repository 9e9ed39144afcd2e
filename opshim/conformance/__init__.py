"""Runs torch's OpInfo database on a device and compares it with the CPU.

`opshim opinfo` is the command, and docs/conformance.md the manual. This is a
tool for developers of opshim and of backends, not a part of the public interface.
"""

from opshim.conformance.pool import run
from opshim.conformance.results import Failure, Outcome, Plan, Results

__all__ = ["Failure", "Outcome", "Plan", "Results", "run"]
