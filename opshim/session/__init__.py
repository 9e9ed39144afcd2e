"""`patch()` and `audit()`: scopes, the dispatch mode and the dispatcher kernels."""

from opshim.session.patching import Session, patch

__all__ = ["Session", "patch"]
