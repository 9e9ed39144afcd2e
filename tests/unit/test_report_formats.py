"""The report in a terminal, in a GitHub issue, in a browser and in a notebook."""

import io
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len
from rich.console import Console

from opshim._base.errors import InputError
from opshim.report import Comparison, Report, Row

SAMPLES = Path(__file__).with_name("samples")
BACKEND = {"name": "ocl", "emulated": True}
AWKWARD = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "</code></details><b>bold</b>",
    "[bold red]tag[/nothing] :smile:",
    "a | b `c` *d* _e_ ~~f~~ &amp; $g$",
    "[link](target) ![image](source)",
    "``` \\ # heading",
    "Net.__call__.<locals>.\u5c42[0]",
]


def sample():
    return Report.load(SAMPLES / "report-format-1.json")


def saying(text):
    """A report with `text` in every place that a user's words can reach."""
    words = {"modules": [text], "lines": [text], "signatures": [text], "reason": text}
    row = Row("aten::a", "failed", "cpu", 1, via=[text], **words)
    return Report(BACKEND | {"device": text}, [row], {"torch": text}, notes=[text], error=text)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, [name for name, _ in attrs]))

    def handle_data(self, data):
        self.text += data


def on_github(report):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(report.to_markdown())


def test_the_table_matches_its_sample():
    assert sample().to_text() == (SAMPLES / "report-format-1.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("rows", "options", "verdict"),
    [
        ([("native", "native")], {}, "Runs natively"),
        ([("missing", "decomposition")], {}, "Runs with opshim: 1 gap filled, none through"),
        ([("missing", "cpu"), ("failed", "cpu")], {}, "Runs with opshim: 2 gaps filled, 2 through"),
        ([("missing", "none")], {"error": "x"}, "Does not run"),
        ([("native", "native")], {"error": "x"}, "Stopped by an error"),
        ([("wrong", "native")], {}, "Runs with opshim: 1 gap filled"),
        ([], {}, "Nothing ran on the device"),
        ([], {"traced": False}, "No gap was met"),
    ],
)
def test_the_verdict_comes_first(rows, options, verdict):
    ops = [Row(f"aten::op{n}", *row, 1) for n, row in enumerate(rows)]
    report = Report(BACKEND, ops, **options)
    assert report.to_text().splitlines()[1].startswith(verdict)
    assert report.to_markdown().splitlines()[2].startswith(f"**{verdict}")


def test_unserved_gaps_come_first_and_then_the_costliest():
    rows = [
        Row("aten::cheap", "missing", "cpu", 99, seconds=1),
        Row("aten::stuck", "missing", "none", 1),
    ]
    rows += [
        Row("aten::dear", "missing", "cpu", 1, seconds=2),
        Row("aten::fine", "native", "native", 1),
    ]
    for emulated, order in [(False, ["dear", "cheap"]), (True, ["cheap", "dear"])]:
        text = Report(BACKEND | {"emulated": emulated}, rows).to_text()
        assert re.findall(r"^aten::(\w+)", text, re.M) == ["stuck", *order]
        assert ("2 s" in text) != emulated


@pytest.mark.parametrize("width", [70, 80, 120])
def test_a_table_fits_and_never_cuts_an_op(width):
    op = "aten::_scaled_dot_product_fused_attention_overrideable_backward"
    report = saying("model.encoder.\u5c42." * 12 + " and some words" * 9)
    report.ops.append(Row(op, "missing", "decomposition", 10**9, seconds=1e4, bytes_copied=10**13))
    others = [Report({"name": f"backend-{n}.2.0", "emulated": True}, report.ops) for n in range(7)]
    for shown in (report, Comparison(others)):
        text = shown.to_text(width)
        assert max(map(cell_len, text.splitlines())) <= width
        assert op in text


@pytest.mark.parametrize("text", AWKWARD)
@pytest.mark.parametrize("render", [Report.to_html, Report._repr_html_, on_github])
def test_users_text_stays_text_in_a_page(render, text):
    plain, page = Page(render(saying("WORD"))), Page(render(saying(text)))
    assert [tag for tag in page.tags if tag[0] != "code"] == [
        t for t in plain.tags if t[0] != "code"
    ]
    assert page.text.count(text) == plain.text.count("WORD") > 5


@pytest.mark.parametrize("text", AWKWARD)
def test_users_text_stays_text_in_rich(text):
    console = Console(file=io.StringIO(), width=200)
    console.print(saying(text))
    assert console.file.getvalue().count(text) == saying("WORD").to_text(200).count("WORD")


def test_markdown_mentions_nobody_and_links_no_issue():
    outside_code = re.sub(
        r"<code.*?</code>", "", on_github(saying("ask @ana about #12")), flags=re.S
    )
    assert "@ana" not in outside_code
    assert "#12" not in outside_code


def test_control_codes_never_reach_the_terminal():
    text = saying("a\x1b[2Jb\x07c\u202ed\udcffe").to_text(200)
    assert r"a\x1b[2Jb\x07c\u202ed\udcffe" in text
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "path",
    [
        "/home/zelda/work/train.py:3",
        "/Users/zelda/work/train.py:3",
        "C:\\Users\\zelda\\work\\train.py:3",
        "C:\\\\Users\\\\zelda\\\\work\\\\train.py:3",
        "c:/users/Zelda O'Neil/work/train.py:3",
        "/mnt/c/Users/zelda/work/train.py:3",
        'File "/home/zelda/a.py" read /scratch/zelda/work/train.py:3',
    ],
)
def test_what_is_published_names_no_user(path):
    report = saying(path)
    report.ops[0].reproduction = f"load({path!r})"
    for text in (
        report.to_markdown(),
        report.to_html(),
        Comparison([report, report]).to_markdown(),
    ):
        assert not re.search("zelda|neil", text, re.IGNORECASE)
        assert "train.py:3" in text


def test_an_unusual_home_folder_is_hidden_and_ops_are_not(monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, "/srv/people/m4x")
    monkeypatch.setenv("LOGNAME", "max")
    report = saying("/srv/people/m4x/train.py, /tmp/pytest-of-max/a.py")
    report.ops[0].op = "aten::max"
    text = report.to_markdown()
    assert "`~/train.py" in text
    assert "/tmp/pytest-of-USER/a.py" in text
    assert "`aten::max`" in text


def test_a_huge_report_still_fits_an_issue_and_says_what_it_left_out():
    rows = [
        Row(f"aten::op{n}", "failed", "cpu", 1, seconds=n, reason="why " * 50, lines=["a.py:1"])
        for n in range(1200)
    ]
    text = Report(BACKEND | {"emulated": False}, rows).to_markdown()
    assert len(text) <= 20_000
    assert "`aten::op1199`" in text
    assert "left out" in text


def test_the_page_loads_nothing_from_elsewhere():
    source = sample().to_html()
    assert not {"src", "href"} & {name for _, names in Page(source).tags for name in names}
    assert "url(" not in source
    assert "Calls by route" in source
    assert source.isascii()


def test_a_notebook_gets_no_script_and_no_rule_outside_its_box():
    source = sample()._repr_html_()
    assert "<script" not in source
    style = re.sub(r"/\*.*?\*/", "", re.search("<style>(.*)</style>", source, re.S)[1], flags=re.S)
    selectors = re.findall(r"([^{}]+)\{", style)
    assert all(selector.strip().startswith((".opshim", "@media")) for selector in selectors)


class Terminal(io.TextIOWrapper):
    def __init__(self, encoding="utf-8"):
        super().__init__(io.BytesIO(), encoding, newline="\n")

    def isatty(self):
        return True

    def read(self):
        return self.buffer.getvalue().decode(self.encoding)


@pytest.mark.parametrize("no_color", [False, True])
def test_no_color(no_color, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "1" if no_color else "")
    terminal = Terminal()
    sample().show(terminal)
    assert ("\x1b[" in terminal.read()) != no_color


@pytest.mark.parametrize("encoding", ["ascii", "cp437", "cp1252", "cp932"])
@pytest.mark.parametrize("format", ["table", "markdown", "json", "html"])
def test_a_code_page_loses_nothing(encoding, format):
    terminal = Terminal(encoding)
    saying("net.\u0e01").show(terminal, format)
    assert re.search(r"net\.(\\u0e01|&#3585;)", terminal.read())


@pytest.mark.parametrize(
    ("name", "start"),
    [("r.json", "{"), ("r.MD", "###"), ("r.html", "<!doctype"), ("r.txt", "opshim report")],
)
def test_save_follows_the_suffix(name, start, tmp_path):
    sample().save(tmp_path / name)
    assert (tmp_path / name).read_text(encoding="utf-8").startswith(start)


def test_an_unknown_suffix_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"end it in \.json"):
        sample().save(tmp_path / "model.pt")
    assert not list(tmp_path.iterdir())
