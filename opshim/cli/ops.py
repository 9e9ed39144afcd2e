"""`opshim ops`: a backend's table, with the route for each gap."""

import argparse

from opshim.backends.profile import Profile, load_profile
from opshim.cli.options import add_device_options
from opshim.cli.output import add_output_options, check_output, emit, notice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pattern",
        nargs="?",
        default="",
        metavar="PATTERN",
        help="part of an op's name, a wildcard such as 'upsample*2d*', or a family such as pooling",
    )
    add_device_options(parser)
    parser.add_argument("--gaps", action="store_true", help="leave out what the backend serves")
    add_output_options(parser)


def _live_profile(name: str | None) -> Profile | None:
    import opshim
    from opshim.backends.live import backend_of
    from opshim.backends.snapshot import snapshot

    device = opshim.device(name)
    if name is None and device.type == "cpu":
        return None
    return snapshot(backend_of(device))


def run(args: argparse.Namespace) -> int:
    check_output(args)
    # A profile is only read, not emulated, so this works on a torch too old for embedded devices.
    profile = _live_profile(args.backend) if args.emulate is None else load_profile(args.emulate)
    is_live = args.emulate is None and profile is not None
    if profile is None:
        notice("no accelerator found, so listing DirectML (choose with --backend or --emulate)")
        profile = load_profile("directml")

    from opshim.tools.ops.forecast import Forecast
    from opshim.tools.ops.listing import Listing

    emit(Listing(Forecast(profile), is_live, args.pattern.strip(), args.gaps), args)
    return 0
