"""Documents in a terminal or a pipe.

rich's own Table cuts or folds a long cell, and a cut op name cannot be searched for. Here a row
gives way instead: minor columns drop to a line below it, and a long name takes a line to itself.
All decoration is ASCII, which every code page has.
"""

import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TextIO

from rich.cells import cell_len, chop_cells
from rich.console import Console, ConsoleOptions
from rich.text import Text

from opshim.report import document as doc
from opshim.report.text import encodable, one_line, printable

_STYLES = {"plain": "", "good": "green", "warn": "yellow", "bad": "bold red", "muted": "dim"}
_GAP = 2
_LONGEST_OP = 78
_ROOM_FOR_NAMES = 32  # what a first column needs before the others may keep their long forms


@dataclass
class View:
    """A document as a rich renderable."""

    document: doc.Document
    unfold: bool = False

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        safe = doc.map_text(
            self.document, lambda text: encodable(printable(text), options.encoding)
        )
        lines = [*_wrap(safe.title, options.max_width, "bold")]
        lines += _blocks(safe.blocks, options.max_width, self.unfold)
        for line in lines:
            line.rstrip()
            line.no_wrap, line.overflow = True, "ignore"
            yield line


def show(document: doc.Document, file: TextIO, unfold: bool) -> None:
    # Under NO_COLOR rich would still send bold and dim.
    colours = None if os.environ.get("NO_COLOR") else "auto"
    console = _Console(file=file, color_system=colours, force_jupyter=False)  # type: ignore[arg-type]
    console.print(View(document, unfold), crop=False)


def render(document: doc.Document, width: int, unfold: bool) -> str:
    file = io.StringIO()
    console = Console(
        file=file, width=width, color_system=None, force_jupyter=False, legacy_windows=False
    )
    console.print(View(document, unfold), crop=False)
    return file.getvalue()


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # rich would exit, which is not a library's decision to make.
        raise


def _blocks(blocks: list[doc.Block], width: int, unfold: bool) -> Iterator[Text]:
    previous: doc.Block | None = None
    for block in blocks:
        lines = list(_block(block, width, unfold))
        if not lines:
            continue
        prose = (doc.Paragraph, doc.Fold, doc.Facts)
        runs_on = isinstance(previous, prose) and isinstance(block, prose) and not unfold
        opens = previous is None and isinstance(block, prose)
        if not (runs_on or opens or isinstance(previous, doc.Heading)):
            yield Text()
        yield from lines
        previous = block


def _block(block: doc.Block, width: int, unfold: bool) -> Iterator[Text]:
    match block:
        case doc.Heading(text):
            yield from _wrap(text, width, "bold")
        case doc.Paragraph(text, tone):
            yield from _wrap(text, width, _STYLES[tone])
        case doc.Names(names):
            yield from _wrap(" ".join(names), width, indent=_GAP)
        case doc.Code(text, language):
            for line in text.expandtabs(4).split("\n"):
                if language or cell_len(line) + 4 <= width:
                    yield Text(f"    {line}")  # A program is there to be copied, so stays whole.
                else:
                    yield from _wrap(line, width, indent=4)
        case doc.Facts(items):
            indent = max((cell_len(label) for label, _ in items), default=0) + _GAP
            for label, value in items:
                first, *rest = _wrap(value or "-", width, indent=indent)
                yield Text.assemble((label, "dim"), first[cell_len(label) :])
                yield from rest
        case doc.Fold(summary, inner):
            yield from _wrap(summary, width)
            if unfold:
                yield from _blocks(inner, width, unfold)
        case doc.Table():
            yield from _table(block, width)


def _wrap(text: str, width: int, style: str = "", indent: int = 0) -> Iterator[Text]:
    return _flow((Text(word, style) for word in text.split() or [""]), width, indent)


def _flow(words: Iterable[Text], width: int, indent: int) -> Iterator[Text]:
    """Fill lines with words, breaking only one that no line could hold."""
    line: list[Text] = []
    used = indent
    for word in (piece for whole in words for piece in _pieces(whole, width - indent)):
        if line and used + word.cell_len > width:
            yield Text(" " * indent) + Text(" ").join(line)
            line, used = [], indent
        line.append(word)
        used += word.cell_len + 1
    if line:
        yield Text(" " * indent) + Text(" ").join(line)


def _pieces(word: Text, room: int) -> list[Text]:
    if word.cell_len <= room or ("::" in word.plain and word.cell_len <= _LONGEST_OP):
        return [word]
    return [Text(piece, word.style) for piece in chop_cells(word.plain, max(room, 8))]


def _table(table: doc.Table, width: int) -> Iterator[Text]:
    header = doc.Line([doc.Cell(column.title, short=column.short) for column in table.columns])
    header, *lines = doc.map_text([header, *table.lines], one_line)
    shown = list(range(len(table.columns)))
    short = False

    def text_of(cell: doc.Cell) -> str:
        return cell.short if short and cell.short else cell.text

    def measure() -> list[int]:
        return [max(cell_len(text_of(line.cells[n])) for line in (header, *lines)) for n in shown]

    def room() -> int:
        return width - sum(size + _GAP for size in measure()[1:])

    if room() < measure()[0]:
        shown = [n for n in shown if not table.columns[n].below]
    short = room() < min(measure()[0], _ROOM_FOR_NAMES)
    widths = measure()
    widths[0] = max(min(widths[0], room()), 0)

    def row(line: doc.Line) -> Iterator[Text]:
        text = Text()
        for n, size in zip(shown, widths, strict=True):
            cell = Text(text_of(line.cells[n]), _STYLES[line.cells[n].tone])
            if n == 0 and cell.cell_len > size:
                yield from _wrap(cell.plain, width, _STYLES[line.cells[n].tone])
                cell = Text()
            cell.align("right" if table.columns[n].kind == "number" else "left", size)
            text += Text(" " * _GAP if n else "") + cell
        yield text

    for text in row(header):
        text.stylize("bold")
        yield text
    yield Text("-" * min(width, sum(widths) + _GAP * (len(widths) - 1)), "dim")
    for line in lines:
        yield from row(line)
        below = [cell for n, cell in enumerate(line.cells) if n not in shown and cell.text]
        yield from _flow(_words(below), width, _GAP)
        if line.note:
            yield from _wrap(line.note, width, "dim", _GAP)
    if short:
        for group in ([header], lines):
            key = {cell.short: cell.text for line in group for cell in line.cells if cell.short}
            entries = (Text(f"{brief} = {full} ", "dim") for brief, full in key.items())
            yield from _flow(entries, width, 0)


def _words(cells: list[doc.Cell]) -> Iterator[Text]:
    for n, cell in enumerate(cells):
        style = _STYLES[cell.tone] or "dim"
        *words, last = cell.text.split()
        yield from (Text(word, style) for word in words)
        yield Text(last if n == len(cells) - 1 else f"{last};", style)
