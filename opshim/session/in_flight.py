"""Which op was running when the program stopped, by an exception or by the end of its process."""

import mmap
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opshim._torch.ops import Op
from opshim.routing.router import TracedCall

_ROOM = 256
_mapped: mmap.mmap | None = None


def raised_in(error: BaseException | None) -> str:
    """The traced op that an exception came out of. Empty if it came out of none."""
    for frame, _ in traceback.walk_tb(error.__traceback__ if error else None):
        if frame.f_code.co_name == "trace":
            for value in frame.f_locals.values():
                if isinstance(value, TracedCall):
                    return value.op.name()
    return ""


def write_to(path: Path) -> None:
    """From now on this file holds the running op's name, and zeros after it.

    It is mapped, so that writing takes no system call and yet survives an abort.
    """
    global _mapped
    path.write_bytes(bytes(_ROOM))
    with path.open("r+b") as file:
        _mapped = mmap.mmap(file.fileno(), _ROOM)


def announcing(op: Op, call: Callable[..., Any]) -> Callable[..., Any]:
    """`call`, which now names `op` while it runs. It is unchanged if nobody has asked for that."""
    if _mapped is None:
        return call
    mapped, name = _mapped, op.name().encode()[:_ROOM].ljust(_ROOM, b"\0")
    nothing = bytes(_ROOM)

    def announced(*args: Any) -> Any:
        mapped[:] = name
        try:
            return call(*args)
        finally:
            mapped[:] = nothing

    return announced
