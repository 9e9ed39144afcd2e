"""The Markdown pages: one for each backend, and an index."""

from collections import defaultdict
from collections.abc import Iterable
from importlib import metadata

from coverage_reports.models import MODELS
from opshim.report import Report, percent
from opshim.report.view import verdict

#: Each model's report on one backend.
Results = dict[str, Report]

_MOST_KERNELS = 40
_MOST_NAMED_MODELS = 4


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _any(results: Results) -> Report:
    return next(iter(results.values()))


def _kind(results: Results) -> str:
    return "emulated" if _any(results).backend["emulated"] else "live"


def ranked_gaps(results: Results) -> list[tuple[str, list[str]]]:
    """Each kernel that the backend lacks or gets wrong, with its models, the most needed first."""
    held_back: dict[str, list[str]] = defaultdict(list)
    for name, report in results.items():
        for op in {row.op for row in report.gaps}:
            held_back[op].append(name)
    return sorted(held_back.items(), key=lambda item: (-len(item[1]), item[0]))


def _kernel_row(op: str, models: list[str], results: Results) -> list[str]:
    rows = [row for report in results.values() for row in report.gaps if row.op == op]
    statuses = {"falls back" if row.status == "native" else row.status for row in rows}
    routes = {"contiguous copies" if row.route == "native" else row.route for row in rows}
    named = ", ".join(models) if len(models) <= _MOST_NAMED_MODELS else ""
    return [f"`{op}`", str(len(models)), *(", ".join(sorted(s)) for s in (statuses, routes)), named]


def _model_row(name: str, report: Report) -> list[str]:
    gaps = len({row.op for row in report.gaps})
    shares = map(percent, (report.native_share, report.on_device_share))
    runs = verdict(report)[0].text
    return [name, MODELS[name].field, runs, str(len(report.op_names)), str(gaps), *shares]


def backend_page(results: Results) -> str:
    report = _any(results)
    source = (
        "Emulated: the profile's kernel table and known faults, computed on the CPU."
        if _kind(results) == "emulated"
        else f"Live: the backend itself, on {report.backend.get('device') or 'its first device'}."
    )
    ranked = ranked_gaps(results)
    models = [_model_row(*item) for item in results.items()]
    parts = [
        f"# {report.backend_label}",
        f"{source} [The index](README.md) gives the method.",
        _table(["Model", "Field", "Runs?", "Ops", "Gaps", "Native", "On the device"], models),
        *(f"{name} stopped: `{r.error.splitlines()[0]}`" for name, r in results.items() if r.error),
        "## Kernels, by the number of models that they hold back",
        _table(
            ["Kernel", "Models", "Status", "opshim's route", "Needed only by"],
            [_kernel_row(op, names, results) for op, names in ranked[:_MOST_KERNELS]],
        ),
    ]
    by_count: dict[int, list[str]] = defaultdict(list)
    for op, names in ranked[_MOST_KERNELS:]:
        by_count[len(names)].append(f"`{op.removeprefix('aten::')}`")
    parts += [f"Also needed by {number}: {', '.join(ops)}." for number, ops in by_count.items()]
    return "\n\n".join(parts) + "\n"


def index_page(pages: dict[str, Results], command: str) -> str:
    names = list(next(iter(pages.values())))
    libraries = dict.fromkeys(["torch", *(MODELS[name].library for name in names)])
    versions = ", ".join(f"{library} {metadata.version(library)}" for library in libraries)
    backends = []
    for page, results in pages.items():
        working = [r for r in results.values() if not r.error and not r.unserved]
        natively = sum(not report.gaps for report in working)
        on_device = sum(report.on_device_share == 1 for report in working)
        counts = natively, len(working), on_device, len(ranked_gaps(results))
        backends.append([f"[{page}]({page}.md)", _kind(results), *map(str, counts)])
    shares = [[name, *(percent(r[name].native_share) for r in pages.values())] for name in names]
    parts = [
        "# Coverage of well-known models",
        f"One training step (forward, backward and AdamW) of {len(names)} architectures, each in "
        "a tiny configuration from [models.py](models.py), audited on each backend. A backend's "
        "page ranks its missing kernels by the number of models that they hold back.",
        _table(
            ["Backend", "Run", "Models with no gap", "Run with opshim", "With no CPU copy", "Gaps"],
            backends,
        ),
        "An emulated run has a profile's kernel table and known faults, but none of the backend's "
        "code, so it cannot find a new fault. The `mps` profile is an estimate from torch's "
        "source. `bare` has no arithmetic at all, and so lists every kernel that the models need.",
        "## The share of each model's distinct ops that run natively",
        _table(["Model", *pages], shares),
        "## Remaking these pages",
        f"```\npip install -r coverage_reports/requirements.txt\n{command}\n```",
        f"They were made with {versions}.",
    ]
    return "\n\n".join(parts) + "\n"
