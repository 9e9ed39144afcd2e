"""What to do about a run: the kernels that a maintainer should write, and the user's next step."""

import os
import re
import shlex

from opshim.report.document import Block, Code, Facts, Heading, Paragraph
from opshim.report.run import Row, Run
from opshim.report.text import clip, count, duration, near, size

_MOST_KERNELS = 5
_ANY_SCRIPT = "train.py"
_FAULTS = {"wrong": "gives wrong results", "failed": "fails", "missing": "is missing"}


def kernels_to_write(report: Run) -> list[Block]:
    """Those that stop the run, then those that lie, then those that cost a copy or the most."""
    ops: dict[str, list[Row]] = {}
    for row in report.gaps:
        if row.status != "native":
            ops.setdefault(row.op, []).append(row)

    def worth(op: str) -> tuple[bool, ...]:
        rows = ops[op]
        stops = any(row.route == "none" for row in rows)
        return stops, any(row.status == "wrong" for row in rows), any(map(report.left_device, rows))

    best = sorted(ops, key=worth, reverse=True)[:_MOST_KERNELS]  # Ties stay costliest first.
    facts = Facts([(op, _case_for(ops[op], report)) for op in best])
    return [Heading("Kernels most worth writing"), facts] if best else []


def _case_for(rows: list[Row], report: Run) -> str:
    fault = next(text for status, text in _FAULTS.items() if any(r.status == status for r in rows))
    if any(row.route == "none" for row in rows):
        return f"{fault}, and stops the run"
    costs = [count(sum(row.calls for row in rows), "call")]
    if (seconds := sum(row.seconds for row in rows)) and not report.is_emulated:
        costs.append(duration(seconds))
    if copied := sum(row.bytes_copied for row in rows):
        costs.append(f"{size(copied)} through the CPU")
    return f"{fault}; {', '.join(costs)}"


def next_step(report: Run) -> list[Block]:
    """The end of a report: a sentence, and the command that it introduces."""
    blocks: list[Block] = [Heading("Next step")]
    for sentence, words in _steps(report):
        if _ANY_SCRIPT in words and _ANY_SCRIPT not in report.command:
            sentence += f", with your script for {_ANY_SCRIPT}"
        command = " ".join(map(_quoted, ["opshim", *words]))
        blocks += [Paragraph(f"{sentence}:"), Code(command, "shell")]
    return blocks


def _steps(report: Run) -> list[tuple[str, list[str]]]:
    name = clip(str(report.backend.get("name")), 60)
    is_audit = report.command[:1] == ["audit"]
    is_script = len(report.command) > 1 and "--input" not in report.command
    script = near(report.command[1]) if is_script else _ANY_SCRIPT
    arguments = report.arguments if is_script else []

    def audit(*options: str) -> list[str]:
        device = ["--emulate" if report.is_emulated else "--backend", name]
        words = report.command if is_audit else ["audit", script, *device]
        return [*words, *options, *(["--", *arguments] if arguments else [])]

    def run(*options: str) -> list[str]:
        return ["run", *options, script, *arguments]

    tracker = f"at {clip(report.tracker, 200)}" if report.tracker else f"with {name}'s maintainers"
    file_it = f"Write issue.md, and file it {tracker}", audit("-o", "issue.md")
    if report.unserved:
        op = report.unserved[0].op
        sentence = f"To go on, serve {op} yourself with @opshim.register. {file_it[0]}"
        return [(sentence, file_it[1])]
    if report.error and is_audit and not is_script:
        return [("Mend the error above, and audit again", audit())]
    if not report.ops and report.traced and not report.error:
        return [("See which devices this machine has", ["doctor"])]
    if report.error:
        sentence = "See whether the device is to blame, by running on the CPU"
        return [(sentence, run("--backend", "cpu"))]
    if report.is_emulated:
        # The profile `bare` describes no backend that could be installed.
        where, device = ("a GPU", []) if name == "bare" else (name, ["--backend", name])
        sentence = f"This was an emulation. On a machine with {where}, train and check the results"
        return [(sentence, run(*device, "--verify=once"))]
    asked = dict(zip(report.command, report.command[1:], strict=False))
    train = "Train with it", run("--backend", asked.get("--backend", name))
    statuses = {row.status for row in report.gaps}
    if is_audit:
        return [file_it, train] if statuses & {"failed", "wrong"} else [train]
    if statuses - {"native"}:
        return [file_it]
    return [train if report.verified else ("Check the results against the CPU", audit("--verify"))]


def _quoted(word: str) -> str:
    if os.name != "nt":
        return shlex.quote(word)
    # Double quotes are the only ones that cmd and PowerShell share.
    return word if re.fullmatch(r"[\w./\\:=+-]+", word) else '"' + word.replace('"', '""') + '"'
