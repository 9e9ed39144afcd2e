"""Starting Python in a child process, and waiting for it, alike on Windows and elsewhere."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import Any

from opshim._base.package import FOLDER

#: Ctrl-C, and Windows' Ctrl-Break.
INTERRUPTS = [getattr(signal, name) for name in ("SIGINT", "SIGBREAK") if hasattr(signal, name)]
#: Windows handles no signal during a wait, so a long wait is made of short ones.
POLL_SECONDS = 0.1
#: The environment variable through which a script's own children join its run.
JOB_VARIABLE = "OPSHIM_JOB"

_log = logging.getLogger(__name__)
# Imports this very opshim, and nothing from the current folder, which `-c` puts on the path.
_PREAMBLE = """\
import sys
sys.path[:] = [sys.argv.pop(1), *(sys.argv.pop(1).splitlines() or filter(None, sys.path))]
import opshim
del sys.path[0]
"""


def start(code: str, *args: object, inherit_path: bool = True, **options: Any) -> Popen[Any]:
    """A `Popen`, given these options, that runs `code` with `sys` imported and `args` in its argv.

    The child searches for modules where this process does, or else where a new Python would.
    """
    path = [entry or os.getcwd() for entry in map(str, sys.path)] if inherit_path else []
    if path[:1] == [os.getcwd()]:
        path.append(path.pop(0))  # `python -m` put it first, where a random.py hides Python's.
    home = str(FOLDER.parent)
    command = [sys.executable, "-c", _PREAMBLE + code, home, "\n".join(path), *map(str, args)]
    env = dict(options.pop("env", None) or os.environ)
    env.pop(JOB_VARIABLE, None)
    child = Popen(command, env=env, **options)
    _log.debug("started process %d: %s %s", child.pid, code, args)
    return child


def start_watchdog(code: str, *args: object, **options: Any) -> Popen[Any]:
    """`start` a process whose input ends when this one does, even by a kill, as on Windows.

    It has a session or console of its own, and so outlives a closed terminal.
    """
    flags = getattr(subprocess, "CREATE_NO_WINDOW", 0)
    return start(code, *args, stdin=PIPE, start_new_session=True, creationflags=flags, **options)


def wait(child: Popen[Any], seconds: float) -> int | None:
    """The child's exit status, or None if it still runs after `seconds`."""
    deadline = time.monotonic() + seconds
    while child.poll() is None and time.monotonic() < deadline:
        with suppress(TimeoutExpired):
            child.wait(POLL_SECONDS)
    return child.returncode


def end(child: Popen[Any]) -> None:
    child.kill()
    status = child.wait()
    _log.debug("process %d %s", child.pid, describe_exit(status))


def run(code: str, *args: object, seconds: float, **options: Any) -> tuple[int | None, str]:
    """The exit status, or None if the time ran out, and the last line that the child printed."""
    # A file, not a pipe, which a hung grandchild could hold open past the time limit.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        child = start(code, *args, stdin=DEVNULL, stdout=log, stderr=log, **options)
        try:
            status = wait(child, seconds)
        finally:
            end(child)
        log.seek(0)
        return status, log.read().strip().rpartition("\n")[2]


def raise_on_signals(stack: ExitStack) -> None:
    """Make Ctrl-Break and SIGTERM raise, as Ctrl-C does, so that the children can be ended."""
    if threading.current_thread() is threading.main_thread():
        handlers: dict[int, Any] = dict.fromkeys(INTERRUPTS[1:], signal.default_int_handler)
        handlers[signal.SIGTERM] = lambda number, frame: sys.exit(128 + number)
        for number, handler in handlers.items():
            stack.callback(signal.signal, number, signal.signal(number, handler))


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was ended by a signal ({signal.strsignal(-status)})"
    # Windows reports a crash as a status such as 0xC0000005.
    return f"exited with status {status:#x}" if status > 255 else f"exited with status {status}"
