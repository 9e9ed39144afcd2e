"""What this thread is in the middle of: kernels call each other through C++, which cannot say."""

import threading
from typing import TYPE_CHECKING

from opshim._torch.ops import Op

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
