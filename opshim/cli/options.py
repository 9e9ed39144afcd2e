"""The options that several commands share."""

import argparse
import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterator, Sequence

from opshim._base.errors import InputError
from opshim._base.files import check_writable
from opshim.report import Report
from opshim.report.output import FORMATS, Renderable, format_for
from opshim.report.view import verdict


def add_device_options(parser: argparse.ArgumentParser, emulate_all: bool = False) -> None:
    """Add `--backend NAME | --emulate PROFILE`."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--backend",
        metavar="NAME",
        help="a device of this machine: directml, vulkan, ocl, webgpu, mps, xpu, cuda, opencl[:N]",
    )
    group.add_argument(
        "--emulate",
        metavar="PROFILE",
        help="that backend's gaps, on any machine: directml, directml-0.2.0, ocl, vulkan, webgpu, "
        "mps, bare or a profile's path" + ("; `all` compares every profile" if emulate_all else ""),
    )


def add_verify_options(parser: argparse.ArgumentParser, default: str) -> None:
    """Add `--verify | --verify=once | --no-verify`. With none of them, `verify` is None."""
    group = parser.add_mutually_exclusive_group()
    # Three flags: an optional value would swallow the FILE in `--verify FILE`.
    for flag, value, text in (
        ("--verify", True, "compare the device's results with the CPU's, for each new shape"),
        ("--verify=once", "once", "compare each kind of call once, and keep the verdicts"),
        ("--no-verify", False, f"compare nothing; {default}"),
    ):
        group.add_argument(flag, dest="verify", action="store_const", const=value, help=text)


def with_verify_joined(words: list[str]) -> list[str]:
    """The options, with `--verify once` as the one word that the parser knows."""
    for place in range(len(words)):
        if words[place : place + 2] == ["--verify", "once"]:
            return [*words[:place], "--verify=once", *words[place + 2 :]]
    return words


def positive(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def add_worker_options(add: Callable[..., object]) -> None:
    """Add the options of a run over OpInfo, through a parser's or a group's `add_argument`."""
    hung = "when a call counts as hung (default: %(default)s)"
    add("--samples", type=positive, metavar="N", help="at most N samples of each entry")
    add("--jobs", type=positive, default=1, metavar="N", help="worker processes (default: 1)")
    add("--timeout", type=positive, default=120, metavar="SECONDS", help=hung)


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
            with contextlib.suppress(OSError):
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
