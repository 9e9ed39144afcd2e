"""Documents as GitHub's Markdown."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass

from opshim.report import document as doc
from opshim.report.text import count, one_line, printable

# Words that GitHub would turn into a mention, a reference, a link, an emoji or a formula. Op names
# and paths are among them, and read better as code anyway.
_ACTIVE = re.compile(r"[@$\\]|#\d|:\S|www\.|\bGH-\d|[\w~]/\w", re.IGNORECASE)
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_BLOCK_START = re.compile(r"^(\d*)([-+=#.)])(?!\d)")
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}


def _escape(text: str) -> str:
    return _MARKUP.sub(lambda match: _ENTITIES.get(match[0], f"&#{ord(match[0])};"), text)


def _code(text: str) -> str:
    text = one_line(text)
    if re.search(r"[`|<]", text):
        # These can end a code span or a table's cell; as entities they cannot.
        return f"<code>{_escape(text)}</code>"
    return f"`{text}`" if text else ""


def _prose(text: str) -> str:
    def word(text: str) -> str:
        core = text.rstrip(".,;:")
        return _code(core) + text[len(core) :] if _ACTIVE.search(core) else _escape(text)

    return _BLOCK_START.sub(r"\1\\\2", " ".join(map(word, one_line(text).split())))


@dataclass(frozen=True)
class _Writer:
    """Renders with at most `details` folded details, and `rows` rows or names, in each block."""

    details: int | None = None
    folded_rows: int | None = None
    rows: int | None = None

    def blocks(self, blocks: list[doc.Block]) -> str:
        return "\n\n".join(part for block in blocks for part in self.block(block))

    def block(self, block: doc.Block) -> Iterator[str]:
        match block:
            case doc.Heading(text):
                yield f"#### {_prose(text)}"
            case doc.Paragraph(text, tone) if text.strip():
                yield f"**{_prose(text)}**" if tone in ("good", "warn", "bad") else _prose(text)
            case doc.Facts(items):
                yield "\n".join(f"- {_prose(label)}: {_prose(value)}" for label, value in items)
            case doc.Names(names):
                yield ", ".join(map(_code, names[: self.rows]))
                yield from _left_out(len(names), self.rows, "more name")
            case doc.Code(text, language):
                fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
                yield f"{fence}{language or 'text'}\n{printable(text)}\n{fence}"
            case doc.Fold(summary, inner):
                writer = _Writer(self.details, self.folded_rows, self.folded_rows)
                yield _details(html.escape(one_line(summary)), writer.blocks(inner))
            case doc.Table():
                yield from self.table(block)

    def table(self, table: doc.Table) -> Iterator[str]:
        lines = table.lines[: self.rows]
        rows = [
            [_prose(column.title) for column in table.columns],
            ["--:" if column.kind == "number" else "---" for column in table.columns],
        ]
        for line in lines:
            pairs = zip(table.columns, line.cells, strict=True)
            rows.append([(_code if c.kind == "code" else _prose)(cell.text) for c, cell in pairs])
        if lines:
            yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
        yield from _left_out(len(table.lines), self.rows, "row")
        detailed = [line for line in lines if line.more]
        # A reproduction is what a maintainer needs most, so those are the last to be left out.
        detailed.sort(key=lambda line: not any(isinstance(b, doc.Code) for b in line.more))
        folds = [
            _details(
                f"<code>{html.escape(one_line(line.cells[0].text))}</code>", self.blocks(line.more)
            )
            for line in detailed[: self.details]
        ]
        if len(folds) > 3:
            folds = [_details(f"Details of {count(len(folds), 'row')}", "\n\n".join(folds))]
        yield from folds
        yield from _left_out(len(detailed), self.details, "folded detail")


def _details(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def _left_out(total: int, kept: int | None, noun: str) -> Iterator[str]:
    if kept is not None and total > kept:
        number = count(total - kept, noun)
        yield f"_{number} left out to keep this short. The JSON format has everything._"


def _ever_shorter() -> Iterator[_Writer]:
    yield _Writer()
    yield _Writer(folded_rows=0)
    yield from (_Writer(details, 0) for details in (100, 50, 25, 10, 5))
    for rows in (None, 600, 500, 400, 300, 200, 100, 50, 20, 5, 0):
        yield from (_Writer(details, 0, rows) for details in (3, 0))


def render(document: doc.Document, limit: int | None) -> str:
    """At most `limit` characters: what is folded goes first, then rows, and the text says so."""

    def write(writer: _Writer, blocks: list[doc.Block]) -> str:
        rest = _left_out(len(document.blocks), len(blocks), "section")
        return "\n\n".join([f"### {_prose(document.title)}", writer.blocks(blocks), *rest]) + "\n"

    for writer in _ever_shorter():
        text = write(writer, document.blocks)
        if limit is None or len(text) <= limit:
            return text
    blocks = document.blocks
    while blocks and limit is not None and len(text) > limit:
        blocks = blocks[: len(blocks) * 3 // 4]
        text = write(_Writer(0, 0, 20), blocks)
    return text
