"""Outliving a kernel that calls `abort()` or reads a bad address, on Windows.

DirectML answers hundreds of the probe's calls that way, while it is only describing a tensor, and a
new worker takes many seconds to start. So the thread that aborts is put to sleep for good.
"""

import ctypes
import queue
import signal
import sys
import threading
from collections.abc import Callable

import torch

_endings: queue.SimpleQueue[bool] = queue.SimpleQueue()


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _sleep_for_good(_: int) -> None:
    _endings.put(True)
    threading.Event().wait()


def aborts(function: Callable[[], None]) -> bool:
    """Call a function, and say whether it aborted. On other systems that ends the process."""
    if sys.platform != "win32":
        function()
        return False

    def run() -> None:
        try:
            # Backward must not put autograd's one thread for the device to sleep.
            with torch.autograd.set_multithreading_enabled(False):
                function()
        finally:
            _endings.put(False)

    ctypes.CDLL("ucrtbase").signal(int(signal.SIGABRT), _sleep_for_good)
    ctypes.CDLL("kernel32").SetUnhandledExceptionFilter(_sleep_for_good)
    threading.Thread(target=run, daemon=True).start()
    return _endings.get()
