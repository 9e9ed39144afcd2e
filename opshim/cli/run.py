"""`opshim run`: an unedited script on the device, with its gaps filled."""

import argparse
import sys

from opshim._base.errors import InputError
from opshim.cli.options import (
    add_device_options,
    add_verify_options,
    pinned_profile,
    with_verify_joined,
)
from opshim.cli.output import check_output, notice
from opshim.report import Report
from opshim.script.job import Program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "opshim run [options] (FILE | -m MODULE) [ARGS]"
    parser.epilog = (
        "Everything after FILE or MODULE goes to the script. It exits as the script does."
    )
    add_device_options(parser)
    parser.add_argument(
        "--no-trace",
        action="store_true",
        help="leave native ops unwatched and at full speed; gaps are still filled and counted",
    )
    parser.add_argument(
        "--compile",
        action="store_true",
        help="on the OpenCL device, compile each model as torch.compile would",
    )
    parser.add_argument(
        "--no-children",
        action="store_true",
        help="leave alone the Python programs that the script starts, which otherwise follow it",
    )
    add_verify_options(parser, default="this is the default")
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="save the report, in the format of FILE's suffix; each rank adds its number",
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    # Cut by hand: argparse would drop a `--` among the script's arguments.
    cut = 0
    while cut < len(argv) and argv[cut].startswith("-") and argv[cut] not in ("-m", "--"):
        has_value = argv[cut] in ("--backend", "--emulate", "-o", "--output")
        cut += 2 if has_value or argv[cut : cut + 2] == ["--verify", "once"] else 1
    args, words = parser.parse_args(with_verify_joined(argv[:cut])), argv[cut:]
    if args.verify and args.no_trace:
        parser.error("--verify has to watch every op, so it cannot go with --no-trace")
    is_module = words[:1] == ["-m"]
    if words[:1] in (["-m"], ["--"]):
        del words[0]
    if not words:
        parser.error("name the script to run, or -m and a module")
    if args.no_children and is_module and words[0].startswith("torch.distributed."):
        # Its ranks are new interpreters, which would run without opshim.
        parser.error("torchrun's ranks are children, so it cannot go with --no-children")
    args.program = Program(words[0], tuple(words[1:]), is_module)
    return args


def run(args: argparse.Namespace) -> int:
    check_output(args)
    args.program.check()
    if args.emulate == "all":
        raise InputError("run takes one profile: `opshim audit --emulate all` compares them")
    profile = pinned_profile(args.emulate)

    from opshim.compat.collectives import path_for_rank
    from opshim.script import runner

    # Before the script can change the environment: its own workers' reports are merged into one.
    path = None if args.output is None else path_for_rank(args.output)

    def deliver(report: Report) -> None:
        if path is not None:
            try:
                report.save(path)
                notice(f"wrote {path}")
                return
            except InputError as error:
                notice(str(error))
        if report.gaps or path is not None:
            report.show(sys.stderr)

    options = {"trace": not args.no_trace, "verify": args.verify or False}
    settings = {"backend": args.backend, "emulate": profile, "children": not args.no_children}
    return runner.run(args.program, deliver, options=options, compiles=args.compile, **settings)
