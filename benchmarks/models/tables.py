"""The figures of the models as tables, and what is wrong with them."""

import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Any

from benchmarks.models.makers import LIBRARIES, RECURRENT
from benchmarks.opencl import results

Figures = dict[str, Any]
# Each ratio: the field that it compares, and the side and run of its two terms.
_RATIOS = {
    "Float32": ("seconds", "ours", "float32", "baseline", "float32"),
    "Traced ÷ untraced": ("seconds", "ours", "traced", "ours", "float32"),
    "Bfloat16 ÷ float32": ("seconds", "ours", "bfloat16", "ours", "float32"),
    "Bfloat16": ("seconds", "ours", "bfloat16", "baseline", "bfloat16"),
    "Memory": ("peak", "ours", "float32", "baseline", "float32"),
    "Memory, bfloat16": ("peak", "ours", "bfloat16", "baseline", "bfloat16"),
}
_COMPILED = {
    "Compiled": ("seconds", "ours", "compiled float32", "baseline", "float32"),
    "Compiled, bfloat16": ("seconds", "ours", "compiled bfloat16", "baseline", "bfloat16"),
    "÷ eager": ("seconds", "ours", "compiled float32", "ours", "float32"),
    "÷ eager, bfloat16": ("seconds", "ours", "compiled bfloat16", "ours", "bfloat16"),
    "Its memory": ("peak", "ours", "compiled float32", "baseline", "float32"),
    "Its memory, bfloat16": ("peak", "ours", "compiled bfloat16", "baseline", "bfloat16"),
}


def _ratio(row: Figures, name: str) -> float | None:
    field, side, run, other_side, other_run = (_RATIOS | _COMPILED)[name]
    other = run in row[side] and row[other_side][other_run][field]
    return row[side][run][field] / other if other else None


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}×"


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.1f}"


def _errors(row: Figures) -> dict[str, float]:
    compiled = row.get("compiled_errors", {})
    return row["errors"] | {f"compiled {precision}": e for precision, e in compiled.items()}


def failures(models: Figures) -> Iterator[str]:
    for name, row in models.items():
        for run, error in _errors(row).items():
            if not results.is_close(error, row["baseline_errors"][run.split()[-1]]):
                yield f"WRONG: {name} in {run}"
            gaps = row["ours"][run]["gaps"]
            yield from (f"ON THE CPU in {name}: {op}" for op, route in gaps if route == "cpu")


def _where(name: str, row: Figures, label: str) -> list[str]:
    run, by_op, precision = row["ours"][label], Counter[str](), label.split()[-1]
    for op, kernel, _, seconds in run["profile"]:
        # A compiled graph's launches belong to no one op.
        by_op[op.partition("::")[2] if label == precision else kernel] += seconds
    total = sum(by_op.values())
    return [
        f"{name}, {label}",
        *map(_ms, (row["baseline"][precision]["seconds"], run["seconds"], run["host_seconds"])),
        _ms(total),
        str(sum(launches for _, _, launches, _ in run["profile"])),
        ", ".join(f"{op} {seconds / total:.0%}" for op, seconds in by_op.most_common(3)),
        f"{_errors(row)[label]:.0e} ({row['baseline_errors'][precision]:.0e})",
    ]


def _first_compiled_steps(figures: Figures) -> dict[str, tuple[float, float]]:
    """Ours and Inductor's, in seconds. For one that was cut short, the time until then."""
    theirs = figures["inductor"]
    return {
        name: (row["first_compiled_step"], theirs[name] or figures["inductor_limit"])
        for name, row in figures["models"].items()
        if name in theirs
    }


def _compiled(figures: Figures) -> Iterator[list[str]]:
    first = _first_compiled_steps(figures)
    for name, row in figures["models"].items():
        if row.get("compiled_errors"):
            cold = ["", ""]
            if name in first:
                over = "" if figures["inductor"][name] else "over "
                cold = [f"{first[name][0]:.0f}", f"{over}{first[name][1]:.0f}"]
            yield [name, *(_times(_ratio(row, ratio)) for ratio in _COMPILED), *cold]


def _targets(figures: Figures) -> Iterator[list[str]]:
    def of(names: Any, *ratios: str) -> list[float]:
        rows = [row for name, row in figures["models"].items() if name in names]
        return [found for row in rows for ratio in ratios if (found := _ratio(row, ratio))]

    mean, first = statistics.geometric_mean, figures["first_step"]
    cold = _first_compiled_steps(figures).values()
    for label, values, join, most, unit in (
        ("Geometric mean of the library models", of(LIBRARIES, "Float32"), mean, 1.7, "×"),
        ("The worst of them", of(LIBRARIES, "Float32"), max, 2.5, "×"),
        ("Traced ÷ untraced, mean", of(LIBRARIES, "Traced ÷ untraced"), mean, 1.1, "×"),
        ("Bfloat16 ÷ float32, mean", of(LIBRARIES, "Bfloat16 ÷ float32"), mean, 1.15, "×"),
        ("Packed recurrent layers, worst", of(RECURRENT, "Float32"), max, 3, "×"),
        ("Peak memory, worst", of(LIBRARIES, "Memory", "Memory, bfloat16"), max, 1.25, "×"),
        ("First step of bert, cold cache", first[:1], max, 15, " s"),
        ("First step of bert, warm cache", first[1:], max, 2, " s"),
        ("Compiled, mean", of(LIBRARIES, "Compiled"), mean, 1.0, "×"),
        ("Compiled in bfloat16, mean", of(LIBRARIES, "Compiled, bfloat16"), mean, 1.25, "×"),
        ("Compiled ÷ eager, worst", of(LIBRARIES, "÷ eager", "÷ eager, bfloat16"), max, 1.05, "×"),
        ("Compiled memory, worst", of(LIBRARIES, *list(_COMPILED)[-2:]), max, 1.25, "×"),
        ("First compiled step ÷ Inductor's, worst", [a / b for a, b in cold], max, 1, "×"),
    ):
        if values:
            missed = ", missed" if join(values) > most else ""
            yield [label, f"{join(values):.2f}{unit}", f"{most}{unit}{missed}"]


def markdown(figures: Figures) -> str:
    models = figures["models"].items()
    devices = {f"{r['ours']['device']}, beside {r['baseline']['device']}" for _, r in models}
    ratios = ([name, *(_times(_ratio(row, ratio)) for ratio in _RATIOS)] for name, row in models)
    head = ["Step", "CUDA, ms", "OpenCL, ms", "Host, ms", "Kernels, ms", "Launches"]
    head += ["Largest shares of the kernels' time", "Gradient error (CUDA's)"]
    where = (_where(name, row, label) for name, row in models for label in _errors(row))
    compiled, cold = list(_compiled(figures)), ["First step, s", "Inductor's, s"]
    parts = [
        *(f"{pair}; torch {figures['torch']}" for pair in devices),
        results.table(["Work", "Measured", "At most"], _targets(figures)),
        results.table(["Model", *_RATIOS], ratios),
        *([results.table(["Model", *_COMPILED, *cold], compiled)] if compiled else []),
        results.table(head, where),
    ]
    return "\n\n".join([*parts, *figures["failures"]])
