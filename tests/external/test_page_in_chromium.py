"""The HTML page in a real browser. Needs Chromium or Chrome on PATH."""

import html
import json
import re
import shutil
import subprocess

import pytest

from opshim.report import Report
from tests.support import ROOT, unavailable

TRAP = "<img src=x onerror=\"document.title='ran'\">"
# The page's policy forbids any other script, so it is driven from a frame around it.
DRIVER = """
const page = document.querySelector("iframe").contentDocument;
const table = page.querySelector("table");
const ops = (root) => [...root.querySelectorAll("tbody tr")]
  .filter((row) => row.checkVisibility())
  .map((row) => (row.cells[0].querySelector("summary") ?? row.cells[0]).textContent);
const sort = (title) => {
  [...table.querySelectorAll("th button")].find((b) => b.textContent === title).click();
  return ops(table);
};
const filter = (text) => {
  const input = page.querySelector("input");
  input.value = text;
  input.dispatchEvent(new Event("input"));
  return ops(page);
};
const style = page.defaultView.getComputedStyle(page.body);
document.querySelector("pre").textContent = JSON.stringify({
  first: ops(page), calls: sort("calls"), again: sort("calls"), name: sort("route"),
  cpu: filter("CPU forward"), folded: filter("relu"), cleared: filter("").length,
  bars: [...page.querySelectorAll(".bar")].map((bar) => bar.offsetWidth),
  title: page.title, images: page.images.length, text: page.body.textContent,
  colours: [style.color, style.backgroundColor],
  places: [...table.querySelectorAll("td:last-child:not(:empty)")]
    .map((cell) => cell.offsetWidth / cell.parentElement.offsetWidth),
  overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
});
"""
LSTM, AMAX = "aten::_thnn_fused_lstm_cell_backward_impl", "aten::amax.out"
SOFTMAX = "aten::_softmax.out"


@pytest.mark.parametrize(("dark", "width"), [(False, 1200), (True, 420)])
def test_the_page(dark, width, tmp_path):
    names = ("chromium", "chromium-browser", "google-chrome", "chrome")
    browser = next(filter(None, map(shutil.which, names)), None) or unavailable("no Chromium")
    report = Report.load(ROOT / "tests" / "unit" / "samples" / "report-format-1.json")
    report.backend["emulated"] = False
    report.ops[2].modules[0] = TRAP
    frame = f'<iframe width="{width}" height="900" srcdoc="{html.escape(report.to_html())}">'
    source = f"{frame}</iframe><pre></pre><script>onload = () => {{{DRIVER}}}</script>"
    (tmp_path / "frame.html").write_text(source, encoding="utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    flags += [f"--blink-settings=preferredColorScheme={int(not dark)}"]
    command = [browser, *flags, (tmp_path / "frame.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300).stdout
    seen = json.loads(html.unescape(re.search("</iframe><pre>(.*?)</pre>", dom, re.S)[1]))

    assert seen["first"] == [LSTM, AMAX, SOFTMAX]
    assert seen["calls"] == seen["again"][::-1] == [LSTM, SOFTMAX, AMAX]
    assert seen["name"] == [AMAX, LSTM, SOFTMAX]
    assert (seen["cpu"], seen["folded"], seen["cleared"]) == ([AMAX], ["aten::relu"], 3)
    assert seen["bars"][0] > seen["bars"][1] > seen["bars"][2] > seen["bars"][3] > 0
    assert (seen["title"], seen["images"]) == ("opshim report: ocl 0.2.0", 0)
    assert TRAP in seen["text"]
    ink, paper = (sum(map(int, re.findall(r"\d+", colour))) / 3 for colour in seen["colours"])
    assert (ink - paper if dark else paper - ink) > 180
    assert min(seen["places"]) > 0.99
    assert not seen["overflows"]
