"""Where a command's result, notices and progress go."""

import argparse
import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterator, Sequence

from opshim._base.errors import InputError
from opshim._base.files import check_writable
from opshim._base.logs import ignoring
from opshim.report import Report
from opshim.report.output import FORMATS, Renderable, format_for
from opshim.report.view import verdict


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """On a terminal, a bar that shows an item's name, the number done and the total."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("Starting", total=None)
        yield lambda name, done, total: bar.update(
            task, description=f"{name:<32.32}", completed=done, total=total
        )


def notice(message: str) -> None:
    """Tell the user something, apart from the command's output."""
    print(f"opshim: {message}", file=sys.stderr)


def add_output_options(parser: argparse.ArgumentParser) -> None:
    """Add `--format` and `-o FILE`."""
    parser.add_argument(
        "--format", choices=FORMATS, help="default: the format of FILE's suffix, else table"
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="write to FILE instead of printing")


def check_output(args: argparse.Namespace, inputs: Sequence[str] = ()) -> None:
    """Refuse a bad `-o FILE` before any work is done. Pins it against a script's `chdir`."""
    if args.output == "-":
        args.output = None
    if args.output is not None:
        check_writable(args.output)
        for path in inputs:
            with ignoring(OSError):
                if os.path.samefile(path, args.output):
                    raise InputError(f"{args.output} is also an input: write to another file")
        args.format = getattr(args, "format", None) or format_for(args.output)
        args.output = os.path.abspath(args.output)


def emit(result: Renderable, args: argparse.Namespace) -> None:
    """Save or print `result` as `--format` and `-o` ask."""
    check_output(args)
    if args.output is not None:
        result.save(args.output, args.format)
        if isinstance(result, Report):
            notice(verdict(result)[1])
        notice(f"wrote {args.output}")
        return
    try:
        result.show(sys.stdout, args.format or "table")
    except OSError as error:
        # The reader of a pipe, such as `head`, has seen enough. Windows says EINVAL for that.
        if error.errno not in (errno.EPIPE, errno.EINVAL):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
