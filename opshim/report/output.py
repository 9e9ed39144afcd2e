"""The formats, for anything that can describe itself as a document and as JSON."""

import json
import sys
from abc import ABC, abstractmethod
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, TextIO

from opshim._base.errors import InputError
from opshim._base.files import StrPath, write_atomic
from opshim.report.document import Document
from opshim.report.text import encodable

if TYPE_CHECKING:
    from rich.console import RenderableType

FORMATS = ("table", "markdown", "json", "html")

_SUFFIXES = {
    "": "json",
    ".json": "json",
    ".md": "markdown",
    ".markdown": "markdown",
    ".html": "html",
    ".htm": "html",
    ".txt": "table",
    ".log": "table",
}


def format_for(path: StrPath) -> str:
    """The format that a file's suffix asks for."""
    suffix = PurePath(path).suffix.lower()
    if suffix not in _SUFFIXES:
        raise InputError(f"cannot tell a format from {path}: end it in .json, .md, .html or .txt")
    return _SUFFIXES[suffix]


class Renderable(ABC):
    """Gives every format to a class that has `document` and `to_dict`.

    The renderers are imported on first use, so that a run which prints nothing pays for none.
    """

    unfold = False  # whether a terminal shows what is otherwise folded away
    markdown_limit: int | None = 65_000  # GitHub refuses an issue of over 65,536 characters

    @abstractmethod
    def document(self) -> Document: ...

    @abstractmethod
    def to_dict(self) -> dict[str, Any]: ...

    def published(self, format: str) -> Document:
        """The document for `markdown` or `html`, which other people will read."""
        return self.document()

    def to_json(self) -> str:
        # ASCII, so that no shell's redirection or code page can damage it.
        return json.dumps(self.to_dict(), indent=2) + "\n"

    def to_markdown(self) -> str:
        """Markdown that fits a GitHub issue, without home folders or user names."""
        from opshim.report import markdown, privacy

        return markdown.render(privacy.anonymous(self.published("markdown")), self.markdown_limit)

    def to_html(self) -> str:
        """One self-contained page, without home folders or user names."""
        from opshim.report import page, privacy

        return page.render(privacy.anonymous(self.published("html")))

    def to_text(self, width: int = 80) -> str:
        """The table as plain text."""
        from opshim.report import terminal

        return terminal.render(self.document(), width, self.unfold)

    def render(self, format: str) -> str:
        renderers = (self.to_text, self.to_markdown, self.to_json, self.to_html)
        if format not in FORMATS:
            raise InputError(f"there is no format {format!r}: choose from {', '.join(FORMATS)}")
        return renderers[FORMATS.index(format)]()

    def save(self, path: StrPath, format: str | None = None) -> None:
        """Write it atomically, in the format of the path's suffix unless one is given."""
        write_atomic(path, self.render(format or format_for(path)))

    def show(self, file: TextIO | None = None, format: str = "table") -> None:
        """Print it, to stdout by default."""
        stream = sys.stdout if file is None else file
        if stream is None:  # pythonw.exe has no streams
            return
        if format == "table":
            from opshim.report import terminal

            terminal.show(self.document(), stream, self.unfold)
        else:
            stream.write(encodable(self.render(format), getattr(stream, "encoding", None)))
        stream.flush()

    def __str__(self) -> str:
        return self.to_text()

    def __rich__(self) -> "RenderableType":
        from opshim.report import terminal

        return terminal.View(self.document(), self.unfold)

    def _repr_html_(self) -> str:
        from opshim.report import page, privacy

        return page.fragment(privacy.anonymous(self.published("html")))
