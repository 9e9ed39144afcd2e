"""`opshim diff`: two profiles, or two reports."""

import argparse

from opshim.cli.output import add_output_options, check_output, emit
from opshim.tools.diff import compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "old", metavar="OLD", help="a saved JSON report, a profile, or a shipped profile's name"
    )
    parser.add_argument("new", metavar="NEW", help="another of the same kind")
    add_output_options(parser)
    parser.epilog = "Example: opshim diff directml-0.2.0 directml"


def run(args: argparse.Namespace) -> int:
    check_output(args, inputs=[args.old, args.new])
    emit(compare(args.old, args.new), args)
    return 0
