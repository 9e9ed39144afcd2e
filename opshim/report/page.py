"""Documents as HTML: a self-contained page, or a fragment for a notebook."""

import base64
import hashlib
import html
from importlib.resources import files

from opshim.report import document as doc
from opshim.report.text import printable


def _asset(name: str) -> str:
    return (files("opshim.report") / name).read_text(encoding="utf-8")


def _text(text: str) -> str:
    # ASCII, so that the page survives a shell that redirects it in some other encoding.
    return html.escape(printable(text)).encode("ascii", "xmlcharrefreplace").decode("ascii")


def render(document: doc.Document) -> str:
    script = _asset("page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>{_text(document.title)}</title>
<style>{_asset("page.css")}</style>
</head>
<body class="opshim opshim-page">
<main>
{_content(document)}
</main>
<script>{script}</script>
</body>
</html>
"""


def fragment(document: doc.Document) -> str:
    """Without the script, which notebooks strip, and in the colours of the notebook's theme."""
    return f'<div class="opshim"><style>{_asset("page.css")}</style>\n{_content(document)}</div>'


def _content(document: doc.Document) -> str:
    return f"<h1>{_text(document.title)}</h1>\n{_blocks(document.blocks)}"


def _blocks(blocks: list[doc.Block]) -> str:
    return "\n".join(map(_block, blocks))


def _block(block: doc.Block) -> str:
    match block:
        case doc.Heading(text):
            return f"<h2>{_text(text)}</h2>"
        case doc.Paragraph(text, tone):
            return f'<p class="{tone}">{_text(text)}</p>'
        case doc.Facts(items):
            pairs = (f"<dt>{_text(label)}</dt><dd>{_text(value)}</dd>" for label, value in items)
            return f"<dl>{''.join(pairs)}</dl>"
        case doc.Names(names):
            return f"<p>{', '.join(f'<code>{_text(name)}</code>' for name in names)}</p>"
        case doc.Code(text):
            return f"<pre>{_text(text)}</pre>"
        case doc.Fold(summary, inner):
            return _details(_text(summary), inner)
        case doc.Table():
            return _table(block)
        case doc.Chart():
            return _chart(block)


def _details(summary: str, blocks: list[doc.Block]) -> str:
    return f"<details><summary>{summary}</summary>\n{_blocks(blocks)}</details>"


def _table(table: doc.Table) -> str:
    head = "".join(f'<th scope="col" class="{c.kind}">{_text(c.title)}</th>' for c in table.columns)
    rows = []
    for line in table.lines:
        cells: list[str] = []
        for column, cell in zip(table.columns, line.cells, strict=True):
            content = _text(cell.text)
            if line.more and not cells:
                content = _details(content, line.more)
            value = "" if cell.value is None else f' data-value="{cell.value}"'
            minor = " minor" if column.below else ""
            cells.append(f'<td class="{column.kind} {cell.tone}{minor}"{value}>{content}</td>')
        rows.append(f"<tr>{''.join(cells)}</tr>\n")
    body = f"<thead><tr>{head}</tr></thead>\n<tbody>\n{''.join(rows)}</tbody>"
    *others, last = table.columns
    # A location is too long for a column, so it gets a line of its own under its row.
    is_located = last.below and last.kind == "code"
    layout = f' class="located" style="--columns:{len(others) - 1}"' if is_located else ""
    return f'<div class="scroll"><table{layout}>{body}</table></div>'


def _chart(chart: doc.Chart) -> str:
    longest = max(cell.value or 0 for _, cell in chart.bars) or 1
    rows = (
        f'<span>{_text(label)}</span><span class="track"><span class="bar {cell.tone}" '
        f'style="width:{(cell.value or 0) / longest:.1%}"></span></span>'
        f'<span class="number">{_text(cell.text)}</span>\n'
        for label, cell in chart.bars
    )
    return f'<h2>{_text(chart.title)}</h2>\n<figure class="chart">\n{"".join(rows)}</figure>'
