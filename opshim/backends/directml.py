"""Asking whether DirectML has an adapter.

With none, it crashes the process at its first use. On Linux even `is_available()` does so about
every other time, so the question goes to another process.
"""

import subprocess
import sys
from functools import cache

_ASK = "import sys, torch_directml as d; sys.exit(0 if d.is_available() else 'none is listed')"


@cache
def adapter_problem() -> str:
    """Why no adapter can be used. Empty if one can."""
    module = sys.modules.get("torch_directml")
    if module is not None and module.__spec__ is None:
        return _ask_here()  # A stand-in, which another process could not import.
    done = subprocess.run(
        [sys.executable, "-c", _ASK], capture_output=True, encoding="utf-8", errors="replace"
    )
    last_line = done.stderr.strip().rpartition("\n")[2]
    return (last_line or f"exit status {done.returncode}") if done.returncode else ""


def has_adapter() -> bool:
    """For a process that has imported torch-directml. On Windows it spares the second process."""
    return not (_ask_here() if sys.platform == "win32" else adapter_problem())


def _ask_here() -> str:
    try:
        return "" if sys.modules["torch_directml"].is_available() else "none is listed"
    except Exception as error:
        return str(error)
