"""`verify=`: comparing what the device computes with the CPU's result."""

from opshim.routing.verify.verifier import Verifier

__all__ = ["Verifier"]
