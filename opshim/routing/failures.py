"""Reading a backend's exception: what it says, and whether another route could help."""

import dis
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from opshim._base.errors import Declined, OpshimError
from opshim._base.files import decode

_NOT_A_GAP = re.compile(
    r"out.of.(\w+.)?(memory|resources)|not enough .{0,30}memory|(could not|can't|cannot|failed to) "
    r"allocate|bad_alloc|allocation.failure|device.{0,12}(lost|removed|hung|reset|suspended)"
    r"|instance has been suspended|GPU will not respond|CUDA error|887A000[567]|8007000E",
    re.IGNORECASE,
)
# A Warning arrives here when the user's filter has made it an error.
_FINAL = (OpshimError, MemoryError, RecursionError, torch.cuda.OutOfMemoryError, Warning)
_LONGEST_MESSAGE = 300


class Crashed(Declined):
    """A route raised what looks like a bug of its own, and what it had changed was put back."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(f"it raised: {message_of(error)}")
        self.error = error


def is_bug(error: BaseException) -> bool:
    """Whether opshim's Python code went wrong, rather than torch or a backend refusing a call."""
    if isinstance(error, (RuntimeError, UnicodeDecodeError, Declined)) or is_final(error):
        return False
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or Path(last.tb_frame.f_code.co_filename).is_relative_to(torch.__path__[0]):
        return False
    # Torch's C++ has no frame of its own, and refuses a dimension or a value with these two.
    in_a_call = "CALL" in dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    return not (in_a_call and isinstance(error, (IndexError, ValueError)))


def message_of(error: BaseException) -> str:
    """The first line of an error, for a report."""
    text = _decoded(error.object) if isinstance(error, UnicodeDecodeError) else str(error)
    line = text.strip().partition("\n")[0].strip() or type(error).__name__
    # The dispatcher follows its first sentence with a wall of keys.
    return line.partition(" This could be because")[0][:_LONGEST_MESSAGE]


def _decoded(data: bytes) -> str:
    """Windows words its errors in the system's code page, which torch takes for UTF-8."""
    if sys.platform == "win32":
        return data.decode("mbcs", errors="replace")
    return str(decode(data, ("gbk", "cp1251", "cp1252")) or data)


def mark_final(error: BaseException) -> None:
    """Keep the ops further out from taking this error for a fault of their own."""
    error.opshim_final = True  # type: ignore[attr-defined]


def call_as_final(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The function may decline, but any other error of its must reach the user."""
    try:
        return function(*args, **kwargs)
    except Declined:
        raise
    except Exception as error:
        mark_final(error)
        raise


def mark_signalled(error: BaseException) -> None:
    """A signal handler raised this, so it tells nothing of the code that it came out of."""
    mark_final(error)
    error.opshim_signalled = True  # type: ignore[attr-defined]


def is_final(error: BaseException) -> bool:
    """Whether the error must reach the user: no other route would be a cure for it."""
    return (
        isinstance(error, _FINAL)
        or getattr(error, "opshim_final", False)
        or _NOT_A_GAP.search(message_of(error)) is not None
    )
