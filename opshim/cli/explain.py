"""`opshim explain`: what the backend errors in a traceback or a log mean."""

import argparse
import io
import os
import sys
from typing import BinaryIO

from opshim._base.errors import InputError
from opshim._base.files import too_large, unreadable
from opshim.cli.output import add_output_options, check_output, emit, notice
from opshim.tools.explain import explain
from opshim.tools.explain.cleaning import SIZE_LIMIT
from opshim.tools.explain.messages import WITH_GAPS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        default="-",
        metavar="FILE",
        help="a log of up to 1 GiB in any common encoding, or - for standard input (the default); "
        "or the message itself, in quotes",
    )
    parser.add_argument(
        "--backend",
        choices=WITH_GAPS,
        default="",
        metavar="NAME",
        help="the backend that wrote the log, where its messages do not say: %(choices)s",
    )
    add_output_options(parser)


def _open(name: str) -> BinaryIO:
    if name == "-":
        if sys.stdin is None:
            raise InputError("there is no standard input: name the log's file")
        if sys.stdin.isatty():
            keys = "Ctrl-Z and Enter" if os.name == "nt" else "Ctrl-D"
            notice(f"paste the error, then press {keys} on an empty line")
            return io.BytesIO(sys.stdin.buffer.read())
        return open(sys.stdin.fileno(), "rb", closefd=False)
    # No path holds either of these, and nearly every message does.
    if ("::" in name or ": " in name) and not os.path.exists(name):
        return io.BytesIO(name.encode(errors="replace"))
    return open(name, "rb")


def run(args: argparse.Namespace) -> int:
    check_output(args, inputs=[args.file])
    name = "the input" if args.file == "-" else args.file
    # Only torch's list of ops is needed, and whoever runs this may well have a broken backend.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    try:
        file = _open(args.file)
    except OSError as error:
        raise unreadable(name, error) from None
    with file:
        if not isinstance(file, io.BytesIO) and os.fstat(file.fileno()).st_size > SIZE_LIMIT:
            raise too_large(name, SIZE_LIMIT)
        explanation = explain(file, name, args.backend)
    emit(explanation, args)
    return 0
