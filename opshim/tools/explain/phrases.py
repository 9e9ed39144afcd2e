"""Finding telling words in a cleaned log, however they were wrapped or quoted."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

# What wrapping and quoting leave between, and inside, the words of a cleaned message.
NOISE = b" \n~'>"
_CELL = 8


@dataclass(frozen=True)
class Phrase:
    words: str

    @cached_property
    def squeezed(self) -> bytes:
        # As in a cleaned log, where every quotation mark is noise and asterisks are gone.
        return self.words.lower().encode().translate(None, NOISE + b'`"*')

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        """Finds the words in lower-case text, however they were wrapped."""
        letters = (re.escape(bytes([letter])) for letter in self.squeezed)
        return re.compile((b"[%b]*" % NOISE).join(letters))


class Sieve:
    """Tells which of some hundred phrases a text holds, without a search for each.

    Cut into cells of 8 bytes, a text that holds a phrase of 15 or more has a cell inside it.
    """

    def __init__(self, phrases: Iterable[bytes]) -> None:
        self._short: set[bytes] = set()
        self._by_cell: dict[int, set[bytes]] = {}
        for phrase in phrases:
            if len(phrase) < 2 * _CELL - 1:
                self._short.add(phrase)
                continue
            for start in range(_CELL):
                self._by_cell.setdefault(_cells(phrase[start:])[0], set()).add(phrase)

    def found_in(self, text: bytes) -> set[bytes]:
        likely = (self._by_cell[cell] for cell in self._by_cell.keys() & _cells(text))
        return {phrase for phrase in self._short.union(*likely) if phrase in text}


def _cells(text: bytes) -> memoryview:
    return memoryview(text)[: len(text) - len(text) % _CELL].cast("Q")
