"""`opshim doctor`: versions, backends, OpenCL devices, and what to install."""

import argparse

from opshim._base.errors import InputError
from opshim.cli.output import add_output_options, check_output, emit
from opshim.tools.doctor.diagnosis import Diagnosis
from opshim.tools.doctor.examination import examine, list_patches


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=float,
        default=60,
        metavar="SECONDS",
        help="how long torch, a backend or OpenCL may take to start (default: 60)",
    )
    parser.add_argument(
        "--patches", action="store_true", help="also list every change that opshim makes to torch"
    )
    add_output_options(parser)


def run(args: argparse.Namespace) -> int:
    if not 0 < args.timeout <= 3600:
        raise InputError(f"--timeout must be above 0 and at most 3600, not {args.timeout:g}")
    check_output(args)
    diagnosis = Diagnosis(examine(args.timeout))
    if args.patches:
        diagnosis.facts["patches"] = list_patches(args.timeout, diagnosis.usable)
    emit(diagnosis, args)
    return 0
