"""The exceptions that opshim raises."""


class OpshimError(Exception):
    """The base of every error that opshim raises at its user."""


class InputError(OpshimError, ValueError):
    """An argument or a file is wrong or unreadable. The message names the cause in one line."""


class DeviceError(OpshimError, RuntimeError):
    """The device that was asked for cannot be used in this process."""


class DeviceTimeoutError(DeviceError):
    """A backend did not start in time. It may be slow rather than broken."""


class KernelError(DeviceError):
    """A kernel that ran earlier met bad data. The op that brings the news is not at fault."""


class KernelIndexError(KernelError, IndexError):
    """A kernel that ran earlier met an index out of range."""


class UnsupportedOpError(OpshimError, NotImplementedError):
    """No allowed route could serve a gap."""


class Declined(Exception):
    """A route cannot serve this call and has changed nothing, so the next route may try."""


def raise_if_signalled(error: BaseException) -> None:
    """For whoever is about to go on in spite of `error`, which a signal handler may have raised."""
    if getattr(error, "opshim_signalled", False):
        raise error


# Tracebacks and pickles name them by their public module.
for _error in (OpshimError, *OpshimError.__subclasses__(), KernelError, KernelIndexError):
    _error.__module__ = "opshim.errors"
