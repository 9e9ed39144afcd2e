"""Asking whether DirectML has an adapter.

With none, it crashes the process at its first use. On Linux even `is_available()` does so about
every other time, and anywhere the import takes torch's one slot for a backend. So the question goes
to another process, unless this is Windows and the import has been made.
"""

import sys
from functools import cache

from opshim._base import processes
from opshim._base.errors import DeviceTimeoutError

#: A first import of torch, which a virus scanner reads along with, can take over a minute.
_SECONDS = 180
_ASK = "import torch_directml as d; sys.exit(0 if d.is_available() else 'none is listed')"


@cache
def adapter_problem() -> str:
    """Why no adapter can be used. Empty if one can. Raises DeviceTimeoutError if nobody knows."""
    module = sys.modules.get("torch_directml")
    # A module without a spec is a substitute, which another process could not import.
    if module is not None and (sys.platform == "win32" or module.__spec__ is None):
        return _ask_here()
    status, last_line = processes.run(_ASK, seconds=_SECONDS)
    if status is None:
        raise DeviceTimeoutError(
            f"torch-directml did not start in {_SECONDS:g} s. The machine may only be busy: "
            "try again, or run `opshim doctor`"
        )
    return (last_line or f"exit status {status}") if status else ""


def has_adapter() -> bool:
    """For a process that has imported torch-directml."""
    return not adapter_problem()


def _ask_here() -> str:
    try:
        return "" if sys.modules["torch_directml"].is_available() else "none is listed"
    except Exception as error:
        return str(error)
