"""What a report shows, in every format: the verdict, the gaps, and the rest folded away."""

import os
import re
from collections import defaultdict

from opshim.report.document import (
    Block,
    Cell,
    Chart,
    Code,
    Column,
    Document,
    Facts,
    Fold,
    Heading,
    Line,
    Paragraph,
    Table,
    Tone,
)
from opshim.report.run import Row, Run
from opshim.report.text import clip, count, duration, percent, size, some

ROUTE_TONES: dict[str, Tone] = {
    "native": "muted",
    "custom": "good",
    "decomposition": "good",
    "opencl": "good",
    "cpu": "warn",
    "none": "bad",
}
STATUS_TONES: dict[str, Tone] = {"failed": "warn", "wrong": "bad"}
_CHECKED: dict[object, str] = {
    False: "Results were not checked against the CPU.",
    "once": "Results were checked against the CPU once for each kind of call, now or earlier.",
    True: "Results were checked against the CPU for each new shape of call.",
}

_COSTS = [Column("calls", "number"), Column("time", "number")]
_GAP_COLUMNS = [
    Column("op", "code"),
    Column("status", below=True),
    Column("phase", below=True),
    Column("route"),
    *_COSTS,
    Column("copied", "number"),
    Column("where", "code", below=True),
]
_NATIVE_COLUMNS = [Column("op", "code"), Column("phase", below=True), *_COSTS]


def verdict(report: Run) -> tuple[Cell, str]:
    """Whether the model runs: in a word or two, and in a sentence."""
    gaps = report.gaps
    if unserved := {row.op for row in report.unserved}:
        ops = count(len(unserved), "op")
        return Cell("no", "bad"), f"Does not run: {ops} could not be served."
    if report.error:
        return Cell("error", "bad"), "Stopped by an error, so this report is partial."
    if not report.ops and report.traced:
        return Cell("nothing ran", "bad"), "Nothing ran on the device."
    if not gaps:
        sentence = "Runs natively: no gaps." if report.traced else "No gap was met."
        return Cell("natively" if report.traced else "no gaps", "good"), sentence
    filled = f"Runs with opshim: {count(len({row.op for row in gaps}), 'gap')} filled"
    if off_device := len(report.op_names - report.on_device_ops):
        return Cell("with opshim", "warn"), f"{filled}, {off_device:,} through the CPU."
    return Cell("with opshim", "good"), f"{filled}, none through the CPU."


def describe(report: Run) -> Document:
    word, sentence = verdict(report)
    blocks: list[Block] = [Paragraph(sentence, word.tone), *_shares(report)]
    if report.error:
        blocks.append(Code(clip(report.error.strip(), 4000)))
    if gaps := report.gaps:
        blocks += [Heading("Gaps, costliest first"), Table(_GAP_COLUMNS, list(map(_gap, gaps)))]
    blocks += _time_by_route(report)
    blocks += _for_speed(report)
    if native := [row for row in report.ops if not (report.is_gap(row) or row.is_for_speed)]:
        calls = count(sum(row.calls for row in native), "call")
        summary = f"The backend served {calls} of {count(len({row.op for row in native}), 'op')}."
        blocks.append(Fold(summary, [_served(native)]))
    blocks += [Paragraph(clip(note, 1000)) for note in remarks(report)]
    if facts := environment_facts(report):
        blocks.append(Paragraph(facts, "muted"))
    return Document(f"opshim report: {clip(report.backend_label, 200)}", blocks)


def remarks(report: Run) -> list[str]:
    """Whether the results were checked, and then the notes."""
    checked = _CHECKED.get(report.verified)
    return [checked, *report.notes] if checked else report.notes


def _for_speed(report: Run) -> list[Block]:
    rows = [row for row in report.ops if row.is_for_speed and not report.is_gap(row)]
    if not rows:
        return []
    text = "The backend can run these, but opshim's OpenCL kernels ran them, as they are faster."
    return [Heading("Taken for speed"), Paragraph(text), _served(rows)]


def _served(rows: list[Row]) -> Table:
    rows = sorted(rows, key=lambda row: (-row.seconds, -row.calls, row.op))
    return Table(_NATIVE_COLUMNS, [Line([Cell(r.op), _phases(r), *_costs(r)]) for r in rows])


def environment_facts(report: Run, device: bool = True) -> str:
    values = dict.fromkeys(("device", "opshim", "torch", "python")) | report.environment
    values["device"] = device and report.backend.get("device")
    return clip(", ".join(f"{key} {value}" for key, value in values.items() if value), 1000)


def _shares(report: Run) -> list[Block]:
    if not report.traced:
        return [Paragraph("Native ops were not traced, so there are no shares to give.")]
    if not report.ops:
        return []
    total = count(len(report.op_names), "op")
    native = f"{percent(report.native_share)} ({len(report.native_ops):,} of {total})"
    on_device = f"{percent(report.on_device_share)} ({len(report.on_device_ops):,} of {total})"
    return [Facts([("Native", native), ("On the device", on_device)])]


def _phases(row: Row) -> Cell:
    return Cell(", ".join(row.phases))


def _costs(row: Row) -> list[Cell]:
    return [Cell(f"{row.calls:,}", value=row.calls), Cell(duration(row.seconds), value=row.seconds)]


def _near(lines: list[str]) -> list[str]:
    """Source lines, without the folder that the reader is in or that a library is installed in."""
    lines = [re.split(r"[\\/](?:site|dist)-packages[\\/]", line)[-1] for line in lines]
    try:
        here = os.getcwd() + os.sep
    except OSError:
        return lines
    return [line.removeprefix(here) for line in lines]


def _gap(row: Row) -> Line:
    forced = row.status == "native" and row.reason in ("", "forced")
    where = ", ".join(clip(place, 120) for place in row.modules[:1] + _near(row.lines[:1]))
    cells = [
        Cell(row.op),
        Cell(
            "forced" if forced else row.status,
            STATUS_TONES.get(row.status, "plain"),
        ),
        _phases(row),
        Cell(row.route, ROUTE_TONES.get(row.route, "plain")),
        *_costs(row),
        Cell(size(row.bytes_copied), value=row.bytes_copied),
        Cell(where),
    ]
    needs_reason = row.route == "none" or not (forced or row.status == "missing")
    return Line(cells, clip(row.reason, 400) if needs_reason else "", _details(row))


def _details(row: Row) -> list[Block]:
    facts = [
        ("Reason", row.reason),
        ("Called by", some([op for op in row.via if op != row.op], 8)),
        ("Modules", some(row.modules, 8) if len(row.modules) > 1 else ""),
        ("Lines", some(_near(row.lines), 8) if len(row.lines) > 1 else ""),
        *(("Arguments", signature) for signature in row.signatures[:3]),
    ]
    shown = [(label, clip(value, 1000)) for label, value in facts if value]
    blocks: list[Block] = [Facts(shown)] if shown else []
    if row.reproduction:
        blocks.append(Code(row.reproduction.rstrip(), "python"))
    return blocks


def _time_by_route(report: Run) -> list[Block]:
    seconds: dict[str, float] = defaultdict(float)
    for row in report.ops:
        seconds[row.route] += row.seconds
    total = sum(seconds.values())
    bars = []
    for route, spent in sorted(seconds.items(), key=lambda item: -item[1]):
        if spent:
            text = f"{duration(spent)} ({percent(spent / total)})"
            bars.append((route, Cell(text, ROUTE_TONES.get(route, "plain"), spent)))
    untimed = any(not row.seconds and not report.is_gap(row) for row in report.ops)
    title = "Time by route" + (" (native ops are not timed)" if untimed else "")
    return [Chart(title, bars)] if bars else []
