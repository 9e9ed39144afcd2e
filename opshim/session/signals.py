"""What a signal handler raises must reach the user's code, wherever the signal lands.

Two places would lose it: a kernel's call, where an exception passes for the kernel's failure and is
rescued, and an embedded device's guard, where it aborts the process.
"""

import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from opshim._base.patches import around, record
from opshim._torch.python_device import inside_guard
from opshim.routing.failures import mark_signalled

_SECONDS_PUT_OFF = 0.001
_set, _get = _signal.signal, _signal.getsignal


class _Guarded:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if inside_guard():
            threading.Timer(_SECONDS_PUT_OFF, _send_again, [number]).start()
            return
        try:
            self.handler(number, frame)
        except Exception as error:
            mark_signalled(error)
            raise


def _send_again(number: int) -> None:
    """Send a real signal, since a simulated one would not wake the main thread from a wait."""
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        signal.raise_signal(number)


def _guarded(handler: Any) -> Any:
    # Asyncio's handler does nothing, and its loop would hear twice of a signal that was put off.
    is_idle = getattr(handler, "__module__", None) == "asyncio.unix_events"
    return _Guarded(_plain(handler)) if callable(handler) and not is_idle else handler


def _plain(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Guarded) else handler


def _convert_handlers(convert: Callable[[Any], Any]) -> None:
    """Only the main thread can set handlers. Those that another leaves guarded work as before."""
    if threading.current_thread() is threading.main_thread():
        for number in range(1, signal.NSIG):
            if (wanted := convert(handler := _get(number))) is not handler:
                _set(number, wanted)


def guard_handlers(stack: ExitStack) -> None:
    """Stand in front of every Python handler, present or to come, unseen by whoever set it."""
    _convert_handlers(_guarded)
    record(stack, "the signal handlers", _convert_handlers, _plain)

    # `signal` looks these up at each call, so `from signal import signal` is covered too.
    @around(stack, _signal, "signal")
    def set_handler(original: Callable[..., Any], number: int, handler: Any) -> Any:
        return _plain(original(number, _guarded(handler)))

    @around(stack, _signal, "getsignal")
    def get_handler(original: Callable[..., Any], number: int) -> Any:
        return _plain(original(number))
