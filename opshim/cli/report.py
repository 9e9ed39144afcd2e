"""`opshim report`: render saved reports."""

import argparse
import glob
import os

from opshim.cli.output import add_output_options, check_output, emit, notice
from opshim.report import Comparison, Report, load_reports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="saved JSON reports; those of different backends are shown side by side",
    )
    parser.add_argument("--native", action="store_true", help="list the native ops in the table")
    add_output_options(parser)


def _expand(patterns: list[str]) -> list[str]:
    """Each file once, with wildcards expanded, since Windows shells leave that to the program."""
    found: dict[str, str] = {}
    for pattern in patterns:
        matches = [] if os.path.exists(pattern) else sorted(glob.glob(pattern))
        for path in matches or [pattern]:
            identity = os.path.normcase(os.path.realpath(path))
            if identity in found:
                notice(f"{path} is named twice and counted once")
            found.setdefault(identity, path)
    return list(found.values())


def run(args: argparse.Namespace) -> int:
    paths = _expand(args.files)
    check_output(args, inputs=paths)
    groups: dict[tuple[object, ...], list[Report]] = {}
    for path in paths:
        for report in load_reports(path):
            groups.setdefault(report.backend_identity, []).append(report)
    merged = [Report.merge(group) for group in groups.values()]
    result = merged[0] if len(merged) == 1 else Comparison(merged)
    result.unfold = args.native
    emit(result, args)
    return 0
