"""A page as plain blocks.

Commands say what to show; one renderer for each format decides how, and does all the escaping.
No string here is markup.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Literal

Tone = Literal["plain", "good", "warn", "bad", "muted"]


@dataclass
class Heading:
    text: str


@dataclass
class Paragraph:
    text: str
    tone: Tone = "plain"


@dataclass
class Facts:
    """Labels with their values."""

    items: list[tuple[str, str]]


@dataclass
class Code:
    text: str
    language: str = ""


@dataclass
class Names:
    """Op names, run together without ever breaking one."""

    names: list[str]


@dataclass
class Fold:
    """Blocks behind a summary. A terminal cannot open it, so it shows the summary alone."""

    summary: str
    blocks: list["Block"]


@dataclass
class Column:
    title: str
    kind: Literal["text", "code", "number"] = "text"
    short: str = ""  # the title in a narrow terminal
    below: bool = False  # in a narrow terminal, moves to a line under its row


@dataclass
class Cell:
    text: str
    tone: Tone = "plain"
    value: float | None = None  # what a number sorts by
    short: str = ""  # the text in a narrow terminal


@dataclass
class Line:
    """A table's row. A terminal shows its `note`; a page folds `more` away."""

    cells: list[Cell]
    note: str = ""
    more: list["Block"] = field(default_factory=list)


@dataclass
class Table:
    columns: list[Column]
    lines: list[Line]


@dataclass
class Chart:
    """Labelled bars, drawn only in HTML."""

    title: str
    bars: list[tuple[str, Cell]]


Block = Heading | Paragraph | Facts | Code | Names | Fold | Table | Chart


@dataclass
class Document:
    title: str
    blocks: list[Block]


def map_text(node: Any, change: Callable[[str], str]) -> Any:
    """A copy of a document, or of part of one, with `change` applied to all of its text."""
    if isinstance(node, str):
        return change(node)
    if isinstance(node, list | tuple):
        return type(node)(map_text(item, change) for item in node)
    if is_dataclass(node) and not isinstance(node, type):
        parts = {part.name: map_text(getattr(node, part.name), change) for part in fields(node)}
        return replace(node, **parts)
    return node
