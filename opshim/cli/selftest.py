"""`opshim selftest`: the OpenCL device's results and speed on this machine."""

import argparse

from opshim._base.errors import InputError
from opshim.cli.output import add_output_options, check_output, emit, progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "`--format markdown` gives a table to paste into an issue. "
        "The exit status is 1 if a check is wrong or fails."
    )
    parser.add_argument(
        "--backend", default="opencl", metavar="opencl:N", help="default: the best OpenCL device"
    )
    add_output_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.backend.strip().lower().partition(":")[0] != "opencl":
        raise InputError(
            f"selftest checks an OpenCL device, not {args.backend!r}: "
            "`opshim opinfo --backend NAME` checks any other"
        )
    check_output(args)
    from opshim.devices.discovery import device

    opened = device(args.backend)
    from opshim.tools.selftest.examination import examine

    with progress_bar() as show:
        results = examine(opened, show)
    emit(results, args)
    return int(bool(results.bad))
