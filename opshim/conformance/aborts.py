"""Outliving a kernel that calls `abort()` or reads a bad address, on Windows.

DirectML answers hundreds of OpInfo's calls that way, while it is only describing a tensor, and a
new worker takes many seconds to start. So the thread that aborts is put to sleep for good.
"""

import ctypes
import inspect
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

import torch

_endings: queue.SimpleQueue[str | BaseException | None] = queue.SimpleQueue()


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _sleep_for_good(_: int) -> None:
    # Whichever of opshim's layers called the kernel has it in a variable of this name.
    ops = (
        frame.f_locals.get("op") for frame, _line in traceback.walk_stack(inspect.currentframe())
    )
    _endings.put(f"{next(filter(None, ops), 'a kernel')} ends the process")
    threading.Event().wait()


def aborts(function: Callable[[], None], on_new_thread: AbstractContextManager) -> str | None:
    """Call a function, and say what aborted in it. On other systems that ends the process.

    `on_new_thread` gives the function's thread what this one has, such as a traced patch.
    """
    if sys.platform != "win32":
        function()
        return None
    entered = ExitStack()

    def run() -> None:
        try:
            # Backward must not put autograd's one thread for the device to sleep.
            with torch.autograd.set_multithreading_enabled(False), entered:
                entered.enter_context(on_new_thread)
                function()
        except BaseException as error:
            _endings.put(error)
        else:
            _endings.put(None)

    ctypes.CDLL("ucrtbase").signal(int(signal.SIGABRT), _sleep_for_good)
    ctypes.CDLL("kernel32").SetUnhandledExceptionFilter(_sleep_for_good)
    threading.Thread(target=run, daemon=True).start()
    ending = _endings.get()
    entered.close()  # A thread that sleeps cannot.
    if isinstance(ending, BaseException):
        raise ending
    return ending
