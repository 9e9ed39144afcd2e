"""A cache whose keys have no end, such as the shapes of a run's calls."""

from collections.abc import Hashable
from typing import TypeVar

V = TypeVar("V")

_MOST_REMEMBERED = 8192


class BoundedDict(dict[Hashable, V]):
    """A dict that empties when it is full. Unlike an LRU cache's, a look-up runs no Python."""

    def remember(self, key: Hashable, value: V) -> None:
        if len(self) >= _MOST_REMEMBERED:
            self.clear()
        self[key] = value
