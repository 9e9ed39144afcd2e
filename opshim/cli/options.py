"""The options that several commands share."""

import argparse
import os
from collections.abc import Callable

from opshim.backends.profile import load_profile, shipped_profiles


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


def pinned_profile(profile: str | None) -> str | None:
    """A checked `--emulate` value that still holds after the script has changed its folder."""
    if profile is None or profile in shipped_profiles():
        return profile
    load_profile(profile)
    return os.path.abspath(profile) if os.path.exists(profile) else profile
