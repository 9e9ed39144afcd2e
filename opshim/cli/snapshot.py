"""`opshim snapshot`: a live backend's kernels, and with `--probe` its faults, as a profile."""

import argparse
import sys
from dataclasses import replace

from opshim._base.errors import InputError
from opshim._base.files import check_writable
from opshim.backends.profile import Profile
from opshim.cli.options import add_device_options, add_worker_options
from opshim.cli.output import notice, progress_bar
from opshim.report.text import count

_DTYPES = "float32,float64,float16,int64,bool"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_options(parser)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the profile (JSON)")
    parser.add_argument(
        "--import",
        dest="imports",
        metavar="MODULE",
        action="append",
        default=[],
        help="import MODULE first, for a backend that opshim does not know by name",
    )
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument(
        "--estimate",
        action="store_true",
        help="for mps, xpu or cuda: read the kernels that torch declares, with no device",
    )
    kind.add_argument(
        "--probe",
        nargs="*",
        metavar="PATTERN",
        help="find faults by trying torch's OpInfo entries: all, or those such as 'linalg.*'",
    )
    add = parser.add_argument_group("options of --probe").add_argument
    add("--dtype", default=_DTYPES, metavar="LIST", help="default: %(default)s")
    add_worker_options(add)


def run(args: argparse.Namespace) -> int:
    check_writable(args.output)
    from opshim.backends import live, snapshot
    from opshim.devices.discovery import open_accelerator

    if args.estimate:
        profile = snapshot.estimate(args.backend)
    else:
        backend = live.backend_of(open_accelerator(args.backend, args.emulate, args.imports))
        profile = snapshot.snapshot(backend)
        if args.probe is not None:
            if backend.native_route == "opencl":
                raise InputError(
                    "the OpenCL device's kernels are opshim's own: "
                    "check them with `opshim opinfo --backend opencl`"
                )
            return _probe(profile, backend.device_name, args)
    _save(profile, args.output)
    return 0


def _save(profile: Profile, path: str) -> None:
    profile.save(path)
    kernels, faults = count(len(profile.kernels), "kernel"), count(len(profile.faults), "fault")
    notice(f"wrote {path}: {kernels}, {faults}")


def _probe(profile: Profile, device_name: str, args: argparse.Namespace) -> int:
    from opshim.conformance.probe.findings import Findings
    from opshim.conformance.probe.table import Conformance
    from opshim.conformance.results import ProbePlan

    dtypes = [name.strip() for name in args.dtype.split(",")]
    plan = ProbePlan(
        args.emulate, args.backend, dtypes, args.probe, samples=args.samples, imports=args.imports
    )
    stopped = False
    with progress_bar() as progress:
        findings = Findings(plan, progress)
        try:
            findings.gather(args.jobs, args.timeout)
        except KeyboardInterrupt:
            stopped = True
    for (entry, dtype), status in findings.unfinished.items():
        notice(f"{entry} in {dtype} was left unfinished: its worker {status}")
    source = f"{profile.source} Probed{f' on {device_name}' if device_name else ''}"
    source += f" in {', '.join(dtypes)}{', until interrupted' if stopped else ''}."
    profile = replace(findings.written_into(profile), source=source)
    if stopped and not profile.probe:
        return 130
    _save(profile, args.output)
    Conformance(profile).show(sys.stdout)
    return 130 if stopped else 0
