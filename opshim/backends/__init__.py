"""What a backend has: a folder for each, with its spec, its profiles and its error messages."""

from opshim.backends.spec import BackendSpec

__all__ = ["BackendSpec"]
