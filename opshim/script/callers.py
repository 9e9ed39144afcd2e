"""Whose code is calling.

A script is told that CUDA exists so that it picks a device. Torch must keep hearing the truth, or
it would start the CUDA driver, and a library must not be led to its own CUDA kernels.
"""

import enum
import functools
from sys import _getframe
from types import FrameType
from typing import Any

from opshim._base import wrappers
from opshim._base.sources import is_installed, is_standard


class Caller(enum.IntEnum):
    TORCH = 0  # and opshim itself
    LIBRARY = 1
    USER = 2


def caller_of(frame: FrameType) -> Caller:
    if frame.f_globals is vars(wrappers) and frame.f_back is not None:
        frame = frame.f_back
    return _classify(frame.f_globals.get("__name__") or "", frame.f_code.co_filename)


@functools.lru_cache(maxsize=4096)
def _classify(module: str, filename: str) -> Caller:
    if module.partition(".")[0] in ("torch", "opshim"):
        return Caller.TORCH
    if module in ("__main__", "__mp_main__"):
        return Caller.USER
    return Caller.LIBRARY if is_installed(filename) or is_standard(filename) else Caller.USER


def by_caller(least: Caller, replacement: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `replacement` for callers from `least` up, and `original` for the rest."""
    return (replacement if caller_of(_getframe(1)) >= least else original)(*args, **kwargs)
