"""The `opshim` command.

Each command is a module with `add_arguments(parser)` and `run(args) -> int`, and imports torch
only inside `run`. One that passes arguments on to a script also has `parse(parser, argv)`.
"""

import argparse
import difflib
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from opshim._base.errors import DeviceError, InputError
from opshim._base.package import __version__

COMMANDS = {
    "audit": "run a model or script for a few steps and name every gap",
    "run": "run an unedited script on the device, with its gaps filled",
    "explain": "say what the backend errors in a traceback or log mean",
    "report": "render saved reports, merged if there are several",
    "ops": "list a backend's ops by family, with the route for each gap",
    "snapshot": "write a live backend's profile",
    "conformance": "show which kernels of a probed profile agree with the CPU",
    "opinfo": "compare a device with the CPU on torch's OpInfo samples",
    "diff": "compare two profiles, or two reports",
    "doctor": "show versions, backends and OpenCL devices, and what to install",
    "selftest": "check an OpenCL GPU's results against the CPU's, and time it",
}

_EPILOG = """\
to start:
  opshim explain error.txt    if you have an error from a backend
  opshim audit train.py       if you have a script

exit status:
  0  done                  1  the script failed, or a gap went unserved
  2  wrong usage or input  3  native coverage is below --fail-under

`opshim COMMAND --help` describes a command."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def _overview() -> argparse.ArgumentParser:
    commands = "\n".join(f"  {name:<13}{summary}" for name, summary in COMMANDS.items())
    parser = _Parser(
        prog="opshim",
        usage="opshim [--version] COMMAND [ARGS]",
        description=f"Run PyTorch on backends with missing kernels.\n\ncommands:\n{commands}",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"opshim {__version__}")
    return parser


def _dispatch(argv: list[str]) -> int:
    if not argv:
        _overview().print_help(sys.stderr)
        return 2
    name, *rest = argv
    if name == "help":
        return _dispatch([*rest[:1], "--help"])
    if name not in COMMANDS:
        if name.startswith("-"):
            _overview().parse_args([name])
        near = ["audit"] if name.endswith(".py") else difflib.get_close_matches(name, COMMANDS, 1)
        hint = f"did you mean `opshim {near[0]}`?" if near else f"choose from {', '.join(COMMANDS)}"
        raise InputError(f"there is no command {name!r}: {hint}")
    command = import_module(f"opshim.cli.{name}")
    summary = COMMANDS[name]
    parser = _Parser(
        prog=f"opshim {name}",
        description=f"{summary[0].upper()}{summary[1:]}.",
        allow_abbrev=False,  # an abbreviation would stop working when an option is added
    )
    command.add_arguments(parser)
    args = command.parse(parser, rest) if hasattr(command, "parse") else parser.parse_args(rest)
    return command.run(args)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except (InputError, DeviceError) as error:
        from opshim.report.text import one_line

        print(f"opshim: {one_line(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
