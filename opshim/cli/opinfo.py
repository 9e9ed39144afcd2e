"""`opshim opinfo`: a device against the CPU, on torch's OpInfo database."""

import argparse
import itertools
import json
from collections import Counter
from dataclasses import fields
from functools import partial
from typing import Any

from opshim._base.files import check_writable
from opshim.cli.options import add_worker_options, positive
from opshim.cli.output import progress_bar
from opshim.conformance import pool
from opshim.conformance.results import FORMS, LAYOUTS, Outcome, Plan, Results


def _options(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object") from None


def _listed(choices: tuple[str, ...], text: str) -> list[str]:
    items = text.split(",")
    if choices and not set(items) <= set(choices):
        raise argparse.ArgumentTypeError(f"choose from {','.join(choices)}")
    return items


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if a failure has no known reason."
    parser.allow_abbrev = True  # As `python -m opshim.conformance` always has.
    add, plan = parser.add_argument, Plan()
    add("patterns", nargs="*", metavar="PATTERN", help="entry names, such as 'linalg.*'")
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--emulate", metavar="PROFILE")
    target.add_argument(
        "--backend", dest="device", metavar="NAME", help="a name that opshim.device() takes"
    )
    target.add_argument(
        "--decompositions", action="store_true", help="check every decomposition, on the CPU"
    )
    target.add_argument("--rerun", metavar="FILE", help="rerun the failures of saved results")
    names, forms, layouts = (partial(_listed, choices) for choices in ((), FORMS, LAYOUTS))
    add("--dtype", dest="dtypes", type=names, default=plan.dtypes, help="such as float32,int64")
    add("--forms", type=forms, default=plan.forms, help=f"of {','.join(FORMS)}")
    add("--layouts", type=layouts, default=plan.layouts, help=f"of {','.join(LAYOUTS)}")
    add("--special", action="store_true", help="put NaN, infinities and extremes in the samples")
    add("--varied", action="store_true", help="add samples of mixed dtypes and of high rank")
    add("--nan", action="store_true", help="with --varied, add samples that hold NaN")
    add("--unpatched", dest="patched", action="store_false", help="run without opshim.patch()")
    keywords = "keywords for opshim.patch()"
    add("--patch", dest="patch_options", type=_options, default={}, metavar="JSON", help=keywords)
    add("--largest", type=positive, metavar="N", help="only samples of up to N elements")
    add("--slice", type=positive, metavar="N", help="only N entries, chosen by the seed")
    add("--seed", type=int, default=0)
    add_worker_options(add)
    add("--baseline", metavar="FILE", help="fail only for cases that pass in these saved results")
    add("--round-trips", action="store_true", help="list the ops that went through the CPU")
    add("-o", "--output", metavar="FILE", help="save the results as JSON")


def _plan(args: argparse.Namespace) -> Plan:
    given = {field.name: getattr(args, field.name) for field in fields(Plan)}
    if args.decompositions:
        given.update(device="cpu", patched=False)
    return Plan(**given)


def _describe(outcome: Outcome) -> str:
    heading = f"{outcome.status.upper()} {outcome.entry} {outcome.dtype}"
    if outcome.reason:
        return f"{heading}, known: {outcome.reason}"
    if not outcome.failures:
        return f"{heading}: {outcome.detail}"
    first = outcome.failures[0]
    return (
        f"{heading}, {len(outcome.failures)} of {outcome.cases} cases; "
        f"{first.form}, {first.layout}, sample {first.sample} ({first.inputs}): {first.message}"
    )


def _share(part: int, whole: int) -> str:
    # Rounded down, so that a share never reads as a target that it misses.
    return f"{part} ({1000 * part // max(whole, 1) / 10}%)"


def _summarise(results: Results, round_trips: bool) -> None:
    if round_trips:
        entries = Counter(op for outcome in results.outcomes for op in outcome.round_trips)
        for op, count in entries.most_common():
            print(f"{count:4} entries send {op} through the CPU")
    for dtype in results.plan.dtypes:
        ran, passed, stayed = results.counts(dtype)
        line = f"{dtype}: {ran} entries, {_share(passed, ran)} pass"
        print(f"{line}, {_share(stayed, ran)} with no round trip" if results.plan.patched else line)


def run(args: argparse.Namespace) -> int:
    earlier = Results.load(args.rerun) if args.rerun else None
    baseline = Results.load(args.baseline) if args.baseline else None
    if args.output:
        check_writable(args.output)
    plan = earlier.plan if earlier else _plan(args)
    only = [outcome.key for outcome in earlier.outcomes if outcome.bad] if earlier else None
    done = itertools.count(1)
    with progress_bar() as show:

        def progress(outcome: Outcome, total: int) -> None:
            show(outcome.entry, next(done), total)
            if outcome.bad and baseline is None:
                print(_describe(outcome), flush=True)

        results = pool.run(plan, args.jobs, args.timeout, only, progress)
    if earlier:
        fresh = {outcome.key: outcome for outcome in results.outcomes}
        results.outcomes = [fresh.get(outcome.key, outcome) for outcome in earlier.outcomes]
    if output := args.output or args.rerun:
        results.save(output)
    failed = [outcome for outcome in results.outcomes if outcome.bad]
    if baseline is not None:
        failed = results.regressions(baseline)
        print(*map(_describe, failed), f"{len(failed)} entries do worse than before", sep="\n")
    _summarise(results, args.round_trips)
    return int(any(not outcome.reason for outcome in failed))
