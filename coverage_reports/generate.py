"""Remake the coverage tables: `python -m coverage_reports`."""

import argparse
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import opshim
from coverage_reports import pages
from coverage_reports.models import MODELS
from opshim._base.files import write_atomic
from opshim.backends.live import backend_of
from opshim.backends.profile import shipped_profiles
from opshim.report import Report


def audit_one(name: str, backend: str, live: bool) -> Report:
    warnings.simplefilter("ignore")  # They would break up the progress bar.
    device = opshim.device(backend) if live else opshim.emulate(backend)
    torch.manual_seed(0)
    model, inputs = MODELS[name].build()
    try:
        return opshim.audit(model, inputs, device=device)
    except Exception as error:  # The page says so, and the other models still get their turn.
        return Report(backend_of(device).describe(), error=f"{type(error).__name__}: {error}")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m coverage_reports", description=__doc__)
    profiles = list(shipped_profiles())
    parser.add_argument("--emulate", nargs="*", choices=profiles, default=profiles)
    parser.add_argument("--live", nargs="+", default=[], metavar="BACKEND", help="add a real one")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent)
    args = parser.parse_args()
    if not args.emulate and not args.live:
        parser.error("no backend is left to audit")
    return args


def main() -> None:
    args = parse()
    # A process holds one out-of-tree backend, and the emulated device is one.
    groups = [[(profile, profile, False) for profile in args.emulate]]
    groups += [[(f"{backend}-live", backend, True)] for backend in args.live]
    results: dict[str, pages.Results] = {}
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True)) as progress:
        bar = progress.add_task("", total=sum(map(len, groups)) * len(args.models))
        for group in groups:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                for page, backend, live in group:
                    for name in args.models:
                        progress.update(bar, description=f"{page}: {name}".ljust(38))
                        report = process.submit(audit_one, name, backend, live).result()
                        results.setdefault(page, {})[name] = report
                        progress.advance(bar)
    for page, reports in results.items():
        write_atomic(args.folder / f"{page}.md", pages.backend_page(reports))
    command = " ".join(["python -m coverage_reports", *sys.argv[1:]])
    write_atomic(args.folder / "README.md", pages.index_page(results, command))
