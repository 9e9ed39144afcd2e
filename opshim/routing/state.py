"""What this thread is in the middle of: kernels call each other through C++, which cannot say."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from opshim._base.errors import Declined
from opshim._torch.ops import Op
from opshim.impls.host.transfer import meter

#: What `serving` names while opshim copies tensors for itself.
MOVING_DATA = ("cpu", "check", "backup")


class Trial:
    """A run of a decomposition that must not leave the device."""

    #: Why the trial failed. It is kept here as well as raised, since a kernel may swallow errors.
    obstacle = ""

    def fail(self, obstacle: str) -> NoReturn:
        self.obstacle = self.obstacle or obstacle
        raise Declined(obstacle)


class _State(threading.local):
    #: The op and route of each gap that is being served, outermost first.
    serving: tuple[tuple[Op, str], ...] = ()
    trial: Trial | None = None
    #: Bytes of `transfer.meter` that some row already holds.
    reported_bytes = 0
    #: How many calls of gaps have been recorded.
    gaps = 0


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
