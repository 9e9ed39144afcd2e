"""Numbers as people read them, and other people's text made safe to show."""

import os
import re
from collections.abc import Sequence

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Controls move a terminal's cursor, bidirectional overrides reorder what follows them, and lone
# surrogates (from undecodable file names) cannot be encoded.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` without colour codes, and with what would act on a display spelled out."""
    plain = _COLOUR.sub("", text.replace("\r\n", "\n"))
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], plain)


def one_line(text: str) -> str:
    return " ".join(printable(text).split())


def encodable(text: str, encoding: str | None) -> str:
    """`text`, with escapes for the characters that a code page lacks."""
    encoding = encoding or "utf-8"
    return text.encode(encoding, errors="backslashreplace").decode(encoding)


def clip(text: str, length: int) -> str:
    """Drop a long text's middle: a traceback ends with its point, a message starts with it."""
    if len(text) <= length:
        return text
    return f"{text[: length // 2]} [...] {text[-length // 2 :]}"


def near(path: str) -> str:
    """A path without the folder that the reader is in."""
    try:
        return path.removeprefix(os.getcwd() + os.sep)
    except OSError:  # That folder has been deleted.
        return path


def some(items: Sequence[str], most: int) -> str:
    """`a, b and 3 more`."""
    shown = ", ".join(items[:most])
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def percent(share: float | None) -> str:
    """A fraction as a percentage that reads 0% or 100% only when it is exactly that."""
    if share is None:
        return "n/a"
    if share in (0, 1):
        return f"{share:.0%}"
    return f"{min(max(share, 0.001), 0.999):.1%}"


def _scaled(value: float, step: int, units: Sequence[str]) -> str:
    for unit in units[:-1]:
        if value < 999.5:
            return f"{value:.3g} {unit}"
        value /= step
    return f"{value:.3g} {units[-1]}" if value < 999.5 else f"{value:,.0f} {units[-1]}"


def duration(seconds: float) -> str:
    return _scaled(max(seconds * 1e6, 1), 1000, ("us", "ms", "s")) if seconds else "-"


def size(nbytes: int) -> str:
    return _scaled(nbytes, 1000, ("B", "kB", "MB", "GB", "TB")) if nbytes else "-"
