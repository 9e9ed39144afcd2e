"""Asking whether DirectML has an adapter.

With none, it crashes the process at its first use. On Linux even `is_available()` does so about
every other time, and anywhere the import takes torch's one slot for a backend. So the question goes
to another process, unless this is Windows and the import has been made.
"""

import subprocess
import sys
from functools import cache

from opshim._base.errors import DeviceTimeoutError

#: A first import of torch, which a virus scanner reads along with, can take over a minute.
_SECONDS = 180
# It searches where this process does, and so not in the current folder, which `-c` would add.
_ASK = (
    "import sys; sys.path[:] = sys.argv[1:]; import torch_directml as d; "
    "sys.exit(0 if d.is_available() else 'none is listed')"
)


@cache
def adapter_problem() -> str:
    """Why no adapter can be used. Empty if one can. Raises DeviceTimeoutError if nobody knows."""
    module = sys.modules.get("torch_directml")
    # A module without a spec is a stand-in, which another process could not import.
    if module is not None and (sys.platform == "win32" or module.__spec__ is None):
        return _ask_here()
    try:
        done = subprocess.run(
            [sys.executable, "-c", _ASK, *sys.path],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise DeviceTimeoutError(
            f"torch-directml did not start in {_SECONDS:g} s. The machine may only be busy: "
            "try again, or run `opshim doctor`"
        ) from None
    last_line = done.stderr.strip().rpartition("\n")[2]
    return (last_line or f"exit status {done.returncode}") if done.returncode else ""


def has_adapter() -> bool:
    """For a process that has imported torch-directml."""
    return not adapter_problem()


def _ask_here() -> str:
    try:
        return "" if sys.modules["torch_directml"].is_available() else "none is listed"
    except Exception as error:
        return str(error)
