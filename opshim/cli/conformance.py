"""`opshim conformance`: a probed profile as a table for the backend's maintainer."""

import argparse

from opshim.backends.profile import load_profile
from opshim.cli.output import add_output_options, emit
from opshim.conformance.probe.table import Conformance


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "profile",
        metavar="PROFILE",
        help="a file from `opshim snapshot --probe`, or a shipped profile's name",
    )
    add_output_options(parser)


def run(args: argparse.Namespace) -> int:
    emit(Conformance(load_profile(args.profile)), args)
    return 0
