"""The memory of the emulated device, which is the host's, and the count of what it holds."""

from functools import partial
from typing import Any


def free_and_total() -> tuple[int, int]:
    import psutil

    memory = psutil.virtual_memory()
    return memory.available, memory.total


class Usage:
    def __init__(self) -> None:
        self.nbytes = self.peak = 0
        #: How many blocks there are, and how many there have been.
        self.blocks = self.allocations = 0
        self.freed: list[int] = []

    def now(self) -> "Usage":
        """Take off the blocks that have died."""
        while self.freed:
            try:
                self.nbytes -= self.freed.pop()
            except IndexError:  # Another thread was first.
                break
            self.blocks -= 1
        return self

    def add(self, nbytes: int) -> None:
        self.now().nbytes += nbytes
        self.peak = max(self.peak, self.nbytes)
        self.blocks += 1
        self.allocations += 1


usage = Usage()


class HostBlock:
    __slots__ = ("__del__", "pointer", "storage")

    def __init__(self, storage: Any) -> None:
        self.storage = storage
        self.pointer = storage.data_ptr()
        usage.add(nbytes := storage.nbytes())
        # Python swallows a Ctrl-C that lands in a finaliser, so this one runs no bytecode.
        self.__del__ = partial(usage.freed.append, nbytes)
