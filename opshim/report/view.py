"""What a report shows, in every format: the verdict, the gaps, and the rest folded away."""

from collections import defaultdict

from opshim._base.sources import within_packages
from opshim.report import advice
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
    Names,
    Paragraph,
    Table,
    Tone,
)
from opshim.report.run import Row, Run
from opshim.report.text import clip, count, duration, near, percent, size, some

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

# An issue lists this many gaps in its table, and gives the details of this many besides faults.
_ISSUE_ROWS, _ISSUE_DETAILS = 20, 5


def verdict(report: Run) -> tuple[Cell, str]:
    """Whether the model runs: in a word or two, and in a sentence."""
    gaps = report.gaps
    if unserved := {row.op for row in report.unserved}:
        stuck = count(len(unserved), "op")
        return Cell("no", "bad"), f"Does not run: {stuck} could not be served."
    if report.error:
        place = f" in {clip(report.stopped_in, 200)}" if report.stopped_in else ""
        return Cell("error", "bad"), f"Stopped by an error{place}, so this report is partial."
    if not report.ops and report.traced:
        return Cell("nothing ran", "bad"), "Nothing ran on the device."
    if not gaps:
        sentence = "Runs natively: no gaps." if report.traced else "No gap was met."
        return Cell("natively" if report.traced else "no gaps", "good"), sentence
    filled = f"Runs with opshim: {count(len(gaps), 'gap')} filled"
    left = len(report.through_cpu_ops)
    if (ops := len({row.op for row in gaps})) != len(gaps):
        filled += f" in {count(ops, 'op')}"
    through = count(left, "op") if ops != len(gaps) else f"{left:,}"
    if left:
        return Cell("with opshim", "warn"), f"{filled}, {through} through the CPU."
    return Cell("with opshim", "good"), f"{filled}, none through the CPU."


def describe(report: Run, format: str = "table") -> Document:
    """A terminal is read by the user; `markdown` and `html` by a backend's maintainer too."""
    word, sentence = verdict(report)
    blocks: list[Block] = [Paragraph(sentence, word.tone), *_shares(report)]
    if report.error:
        blocks.append(Code(clip(report.error.strip(), 4000)))
    if format != "table":
        blocks += advice.kernels_to_write(report)
    blocks += _gaps(report, brief=format == "markdown")
    blocks += _by_route(report)
    blocks += _for_speed(report)
    blocks += _served(report, brief=format == "markdown")
    blocks += [Paragraph(clip(note, 1000)) for note in remarks(report)]
    if facts := environment_facts(report):
        blocks.append(Paragraph(facts, "muted"))
    blocks += advice.next_step(report)
    return Document(f"opshim report: {clip(report.backend_label, 200)}", blocks)


def remarks(report: Run) -> list[str]:
    """Whether the results were checked, and then the notes."""
    checked = _CHECKED.get(report.verified)
    return [checked, *report.notes] if checked else report.notes


def _gaps(report: Run, brief: bool) -> list[Block]:
    if not (gaps := report.gaps):
        return []
    columns = [Column("op", "code"), Column("status", below=True), Column("phase", below=True)]
    columns += [Column("route"), *_cost_columns(report), Column("copied", "number")]
    columns += [Column("where", "code", below=True)]
    shown, rest = gaps, []
    if brief:
        # A kernel that fails or lies is news to its maintainer, however cheap it is.
        first = sorted(gaps, key=lambda row: row.route != "none" and row.status not in STATUS_TONES)
        shown, rest = report.ranked(first[:_ISSUE_ROWS]), first[_ISSUE_ROWS:]
    lines = [_gap(row, report) for row in shown]
    if brief:
        for row, line in list(zip(shown, lines, strict=True))[_ISSUE_DETAILS:]:
            line.more = line.more if row.status in STATUS_TONES else []
    order = "by bytes copied and calls" if report.is_emulated else "costliest first"
    blocks: list[Block] = [Heading(f"Gaps, {order}"), Table(columns, lines)]
    if rest:
        blocks.append(Fold(count(len(rest), "more gap"), [Names([row.op for row in rest])]))
    return blocks


def _for_speed(report: Run) -> list[Block]:
    rows = [row for row in report.ops if row.is_for_speed and not report.is_gap(row)]
    if not rows:
        return []
    text = "The backend can run these, but opshim's OpenCL kernels ran them, as they are faster."
    return [Heading("Taken for speed"), Paragraph(text), _plain_table(rows, report)]


def _served(report: Run, brief: bool) -> list[Block]:
    """The backend's own calls. The summary accounts for every op that `Native` counts."""
    rows = [row for row in report.ops if not (report.is_gap(row) or row.is_for_speed)]
    if not rows:
        return []
    ops, native = {row.op for row in rows}, report.native_ops
    calls = count(sum(row.calls for row in rows if row.op in native), "call")
    summary = f"The backend served {calls} of {count(len(ops & native), 'op')}"
    if partly := ops - native:
        calls = count(sum(row.calls for row in rows if row.op in partly), "call")
        summary += f", and {calls} of {count(len(partly), 'op')} among the gaps"
    if taken := native - ops:
        summary += f". Native also counts {count(len(taken), 'op')} taken for speed"
    return [Fold(f"{summary}.", [Names(sorted(ops)) if brief else _plain_table(rows, report)])]


def _plain_table(rows: list[Row], report: Run) -> Table:
    columns = [Column("op", "code"), Column("phase", below=True), *_cost_columns(report)]
    lines = [Line([Cell(r.op), _phases(r), *_costs(r, report)]) for r in report.ranked(rows)]
    return Table(columns, lines)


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

    def share(ops: set[str], fraction: float | None) -> str:
        if report.error:
            return f"{len(ops):,} of the {total} met before the error"
        return f"{percent(fraction)} ({len(ops):,} of {total})"

    native = share(report.native_ops, report.native_share)
    on_device = share(report.on_device_ops, report.on_device_share)
    return [Facts([("Native", native), ("On the device", on_device)])]


def _phases(row: Row) -> Cell:
    return Cell(", ".join(row.phases + row.io))


def _cost_columns(report: Run) -> list[Column]:
    """An emulator's time says nothing of the backend, so it is left to the JSON."""
    return [Column("calls", "number"), *([] if report.is_emulated else [Column("time", "number")])]


def _costs(row: Row, report: Run) -> list[Cell]:
    time = [] if report.is_emulated else [Cell(duration(row.seconds), value=row.seconds)]
    return [Cell(f"{row.calls:,}", value=row.calls), *time]


def _places(row: Row) -> list[str]:
    """Each module with its line, those that have both first. A library's folder is left out."""
    texts = []
    for module, line in sorted(row.known_places, key=lambda place: not all(place)):
        parts = module, near(within_packages(line))
        texts.append(", ".join(clip(part, 120) for part in parts if part))
    return texts


def _gap(row: Row, report: Run) -> Line:
    forced = row.status == "native" and row.reason in ("", "forced")
    cells = [
        Cell(row.op),
        Cell(
            "forced" if forced else row.status,
            STATUS_TONES.get(row.status, "plain"),
        ),
        _phases(row),
        Cell(row.route, ROUTE_TONES.get(row.route, "plain")),
        *_costs(row, report),
        Cell(size(row.bytes_copied), value=row.bytes_copied),
        Cell("".join(_places(row)[:1])),
    ]
    needs_reason = row.route == "none" or not (forced or row.status == "missing")
    return Line(cells, clip(row.reason, 400) if needs_reason else "", _details(row))


def _details(row: Row) -> list[Block]:
    facts = [
        ("Reason", row.reason),
        ("Called by", some([op for op in row.via if op != row.op], 8)),
        *(("Also at", place) for place in _places(row)[1:8]),
        *(("Arguments", signature) for signature in row.signatures[:3]),
    ]
    shown = [(label, clip(value, 1000)) for label, value in facts if value]
    blocks: list[Block] = [Facts(shown)] if shown else []
    if row.reproduction:
        blocks.append(Code(row.reproduction.rstrip(), "python"))
    return blocks


def _by_route(report: Run) -> list[Block]:
    spent: dict[str, float] = defaultdict(float)
    for row in report.ops:
        is_corrected = row.route == "native" and report.is_gap(row)
        spent["corrected" if is_corrected else row.route] += (
            row.calls if report.is_emulated else row.seconds
        )
    total = sum(spent.values())
    bars = []
    for route, amount in sorted(spent.items(), key=lambda item: -item[1]):
        if amount:
            text = f"{amount:,.0f}" if report.is_emulated else duration(amount)
            text += "" if report.error else f" ({percent(amount / total)})"
            bars.append((route, Cell(text, ROUTE_TONES.get(route, "plain"), amount)))
    untimed = any(not row.seconds and not report.is_gap(row) for row in report.ops)
    title = "Time by route" + (" (native ops are not timed)" if untimed else "")
    return [Chart("Calls by route" if report.is_emulated else title, bars)] if bars else []
