"""Which route serves a gap."""

from opshim.routing.gaps import Gap
from opshim.routing.router import Router

__all__ = ["Gap", "Router"]
