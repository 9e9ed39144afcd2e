"""Missing ops written in terms of other ops, so that the data stays on the device.

Every module of this package is searched for functions decorated with `registry.decomposes`.
"""

from opshim.impls.decompositions.eager import find
from opshim.impls.decompositions.registry import above_autograd, table

__all__ = ["above_autograd", "find", "table"]
