"""A call that the backend's kernel cannot take."""

from collections.abc import Callable
from typing import Any, NamedTuple

from opshim._torch.dispatcher import Kernel

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Gap(NamedTuple):
    #: "missing", "failed" or "wrong"; "native" if only `force=` or speed diverts it.
    status: str
    reason: str = ""
    #: The one route to take, whatever `routes=` allows.
    route: str | None = None
    #: Routes that are known to go wrong on this call.
    avoid: tuple[str, ...] = ()
    #: The backend's kernel, if it is worth trying on contiguous copies.
    native: Kernel | None = None
    #: Writes the report's reproduction, if making the call again would not show the gap.
    reproduce: Callable[[], str] | None = None
