"""`verify=`: comparing what the device computes with the CPU's result."""

from opshim.verify.verifier import Verifier

__all__ = ["Verifier"]
