"""Which route serves a gap."""

from opshim.routing.router import Gap, Router

__all__ = ["Gap", "Router"]
