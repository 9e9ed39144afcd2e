"""`opshim audit`: run a script or a model for a few steps and name every gap."""

import argparse
import math
import os
import re

from opshim._base.errors import InputError
from opshim._base.processes import describe_exit
from opshim.backends.profile import shipped_profiles
from opshim.cli.options import (
    add_device_options,
    add_verify_options,
    pinned_profile,
    with_verify_joined,
)
from opshim.cli.output import add_output_options, check_output, emit, notice
from opshim.report import Comparison, Report, percent
from opshim.script import supervisor
from opshim.script.job import InputSpec, Program, computed_anything

_MOST_ELEMENTS = 2**30
_INPUT = re.compile(r"(\d{1,12}(?:[x,\u00d7]\d{1,12})*)(?::(?:torch\.)?(\w+))?", re.ASCII)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "opshim audit FILE[:NAME] [options] [-- ARGS]"
    parser.epilog = (
        "The script really runs, with ARGS, until its last allowed step. If it does not reach its "
        "end, the files that it overwrote are put back."
    )
    parser.add_argument(
        "file",
        metavar="FILE[:NAME]",
        help="a script; or a file that defines a model, and its class, function or instance",
    )
    add_device_options(parser, emulate_all=True)
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="SHAPE[:DTYPE]",
        help="an argument for the model, such as 8x3x224x224 or 4x128:int64; one for each",
    )
    parser.add_argument(
        "--steps", type=int, default=3, metavar="N", help="optimizer steps to run (default: 3)"
    )
    add_verify_options(parser, default="a live out-of-tree backend defaults to --verify=once")
    add_output_options(parser)
    parser.add_argument(
        "--fail-under",
        type=float,
        metavar="PCT",
        help="exit with status 3 if a smaller share of the distinct ops ran natively",
    )


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    cut = argv.index("--") if "--" in argv else len(argv)
    args, unknown = parser.parse_known_args(with_verify_joined(argv[:cut]))
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}; the script's own go after --")
    args.script_args = argv[cut + 1 :]
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, not {args.steps}")
    if args.fail_under is not None and not 0 <= args.fail_under <= 100:
        parser.error(f"--fail-under is a percentage from 0 to 100, not {args.fail_under:g}")
    return args


def run(args: argparse.Namespace) -> int:
    check_output(args)
    program = _program(args)
    profiles = shipped_profiles() if args.emulate == "all" else (args.emulate,)
    # What a program is to read from stdout must not have the script's prints in it.
    piped = args.output is None and args.format not in (None, "table")
    reports = []
    for number, profile in enumerate(profiles, 1):
        if len(profiles) > 1:
            notice(f"emulating {profile} ({number} of {len(profiles)})")
        outcome = supervisor.audit(
            program,
            output_to_stderr=piped or len(profiles) > 1,
            backend=args.backend,
            emulate=pinned_profile(profile),
            options={} if args.verify is None else {"verify": args.verify},
            steps=args.steps,
        )
        report = outcome.report
        if report is not None:
            report.command, report.arguments = _command(args, profile), list(args.script_args)
        if report is not None and (computed_anything(report) or report.stopped_in):
            reports.append(report)
        elif not outcome.interrupted:
            if report is None:
                notice(f"the audit {describe_exit(outcome.status)} before it began")
                return 1
            report.ops.clear()  # A few copies that went well are no 100%.
            report.error = report.error or f"{program.target} ran nothing on the device."
            reports.append(report)
        if outcome.interrupted:
            break
    if reports:
        emit(reports[0] if len(profiles) == 1 else Comparison(reports), args)
    return 130 if outcome.interrupted else _status(reports, args.fail_under)


def _command(args: argparse.Namespace, profile: str | None) -> list[str]:
    """The words that repeat this audit, without its output options and the script's arguments."""
    options = [("--input", spec) for spec in args.input]
    options += [("--backend", args.backend), ("--emulate", profile)]
    words = [word for option in options if option[1] is not None for word in option]
    verify = {True: ["--verify"], "once": ["--verify=once"], False: ["--no-verify"]}
    return ["audit", args.file, *words, *verify.get(args.verify, [])]


def _program(args: argparse.Namespace) -> Program:
    path, name = args.file, None
    # The colon of a Windows drive is not the one before a name.
    if not os.path.exists(path) and (match := re.fullmatch(r"(.+?\.pyw?):(.+)", path, re.I)):
        path, name = match.groups()
    inputs = tuple(map(_input, args.input))
    program = Program(path, tuple(args.script_args), model=name, inputs=inputs)
    program.check()
    if name and not inputs:
        raise InputError(f"{args.file} needs the shape of its input, as in --input 8x3x224x224")
    return program


def _input(text: str) -> InputSpec:
    match = _INPUT.fullmatch(text.lower().replace(" ", ""))
    if match is None:
        raise InputError(f"bad --input {text!r}: write it as 8x3x224x224, or as 4x128:int64")
    shape = tuple(map(int, re.split(r"\D", match[1])))
    if not 0 < math.prod(shape) <= _MOST_ELEMENTS:
        raise InputError(f"--input {text} must hold from 1 to {_MOST_ELEMENTS:,} elements")
    return InputSpec(shape, match[2] or "float32")


def _status(reports: list[Report], fail_under: float | None) -> int:
    for report in reports:
        if report.error and not report.ops:
            notice(report.error.strip().splitlines()[-1])
    if any(report.error or report.unserved for report in reports):
        return 1
    # The margin lets 29 of 100 pass --fail-under 29, which floating point alone would not.
    low = [r for r in reports if 100 * (r.native_share or 0) < (fail_under or 0) - 1e-9]
    for report in low:
        share = percent(report.native_share)
        notice(f"native coverage on {report.backend_label} is {share}, below {fail_under:g}%")
    return 3 if low else 0
