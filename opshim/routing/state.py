"""What this thread is in the middle of: kernels call each other through C++, which cannot say."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from opshim._torch.ops import Op
from opshim.impls.host.transfer import meter

if TYPE_CHECKING:
    from opshim.routing.router import Router
    from opshim.routing.trial import Trial


#: What `serving` names while opshim copies tensors for itself.
MOVING_DATA = ("cpu", "check", "backup")


class TracedCall:
    """An op that the model called, for as long as it runs."""

    __slots__ = ("gaps", "op", "router")

    def __init__(self, op: Op, router: "Router") -> None:
        self.op = op
        self.router = router
        #: The op and route of each gap that was reported on the way.
        self.gaps: tuple[tuple[Op, str], ...] = ()


class _State(threading.local):
    call: TracedCall | None = None
    #: The op and route of each gap that is being served, outermost first.
    serving: tuple[tuple[Op, str], ...] = ()
    #: Set while a decomposition must not leave the device.
    trial: "Trial | None" = None
    #: Bytes of `transfer.meter` that some row already holds.
    reported_bytes = 0


state = _State()


@contextmanager
def serving(op: Op, route: str) -> Iterator[None]:
    """Mark the block's ops as steps of this route. The paths that every call takes do it inline."""
    outer = state.serving
    state.serving = (*outer, (op, route))
    try:
        yield
    finally:
        state.serving = outer


def unreported_bytes() -> int:
    return meter.bytes - state.reported_bytes


def claim_bytes(since: int) -> int:
    """The bytes moved since `unreported_bytes()` was `since`. The caller must report them."""
    copied = unreported_bytes() - since
    state.reported_bytes += copied
    return copied
