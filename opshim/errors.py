"""The exceptions that opshim raises, under the name that released programs import them by."""

from opshim._base.errors import (
    DeviceError,
    InputError,
    KernelError,
    KernelIndexError,
    OpshimError,
    UnsupportedOpError,
)

__all__ = [
    "DeviceError",
    "InputError",
    "KernelError",
    "KernelIndexError",
    "OpshimError",
    "UnsupportedOpError",
]
