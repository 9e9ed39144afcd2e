"""Compares the two devices' figures, and shows them as tables and a plot."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

# The most that the ratio to CUDA eager should be.
TARGETS = {"policy": 3, "resnet18": 1.8, "gpt": 1.5, "lstm": 3, "unet": 2}
TARGETS |= {"memory": 1.15, "product": 1.3, "bfloat16 product": 2.5}
_TOLERANCE = 1e-4
_BFLOAT16_TOLERANCE = 1e-2  # both sides round, each by up to 4e-3
# Rounding flips some ReLUs and maxima, so gradients may stray as the baseline's own do.
_TIMES_BASELINE = 10
_LOSS_TOLERANCE = 2e-3
_PROFILE_ROWS = 24

Figures = dict[str, Any]


def error(values: Sequence[Tensor], expected: Sequence[Tensor], least: float = 1e-6) -> float:
    """The largest relative error of any tensor, by its norm. Infinite if there is a NaN."""
    norms = [x.double().norm().item() for x in expected]
    floor = least * max(norms)
    differences = [(x.double() - y).norm().item() for x, y in zip(values, expected, strict=True)]
    errors = [d / (norm + floor) for d, norm in zip(differences, norms, strict=True)]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def is_close(wrong: float, usual: float) -> bool:
    """Whether an error is small, or of the order of the baseline's own."""
    return wrong < math.inf and wrong <= max(_TOLERANCE, _TIMES_BASELINE * usual)


def compare_workload(name: str, ours: Figures, theirs: Figures) -> Figures:
    pairs = zip(ours["losses"], theirs["losses"], strict=True)
    losses = [abs(a - b) / abs(b) for a, b in pairs]
    wrong, usual = (error(side["values"], theirs["exact"]) for side in (ours, theirs))
    return {
        "target": TARGETS[name],
        "ours": _plain(ours) | {"error": wrong},
        "baseline": _plain(theirs) | {"error": usual},
        "loss_error": max(losses),
        "correct": all(loss <= _LOSS_TOLERANCE for loss in losses) and is_close(wrong, usual),
    }


def compare_kernel(ours: Figures, theirs: Figures) -> Figures:
    wrong = error(ours["values"], theirs["values"])
    return {
        "target": TARGETS.get(ours["kind"]),
        "ours": _plain(ours) | {"error": wrong},
        "baseline": _plain(theirs),
        "correct": wrong <= (_BFLOAT16_TOLERANCE if "bfloat16" in ours["kind"] else _TOLERANCE),
    }


def _plain(figures: Figures) -> Figures:
    return {key: value for key, value in figures.items() if key not in ("values", "exact", "kind")}


def ratio(row: Figures) -> float:
    return row["ours"]["seconds"] / row["baseline"]["seconds"]


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _speed(name: str, row: Figures, on_cuda: bool) -> list[str]:
    times = [f"{row[side]['seconds'] * 1e3:.3g}" for side in ("ours", "baseline")]
    target = f"{row['target']}×" if row["target"] and on_cuda else ""
    missed = ", missed" if target and ratio(row) > row["target"] else ""
    return [name, *times, f"{ratio(row):.2f}×", target + missed]


def _resources(name: str, row: Figures) -> list[str]:
    ours, theirs = row["ours"], row["baseline"]
    peaks = [side["peak_bytes"] / 2**20 for side in (ours, theirs) if "peak_bytes" in side]
    memory = f"{peaks[0]:,.0f}" + (f" ({peaks[0] / peaks[1]:.2f}×)" if len(peaks) > 1 else "")
    starts = [f"{ours[key]:.1f}" if key in ours else "" for key in ("cold_step", "warm_step")]
    errors = f"{ours['error']:.0e} ({theirs['error']:.0e})"
    return [name, memory, *starts, f"{row['loss_error']:.0e}", errors]


def _profile(title: str, side: Figures) -> str:
    rows = side["profile"]
    total, count = sum(row[3] for row in rows), sum(row[2] for row in rows)
    cells = ([op, kernel, str(n), f"{s * 1e3:.3f}"] for op, kernel, n, s in rows[:_PROFILE_ROWS])
    summary = f"{title}: {total * 1e3:.2f} ms in {count} calls"
    return f"{summary}\n\n{table(['Op', 'Kernel', 'Calls', 'ms'], cells)}"


def markdown(results: Figures) -> str:
    on_cuda = results["baseline"].startswith("CUDA")
    speed = ["OpenCL, ms", "Baseline, ms", "Ratio", "At most"]
    parts = [f"{results['device']}, beside {results['baseline']}; torch {results['torch']}"]
    steps = results["workloads"]
    if steps:
        rows = [
            [*_speed(name, row, on_cuda), f"{row['ours']['host_seconds'] * 1e3:.3g}"]
            for name, row in steps.items()
        ]
        parts.append(table(["Training step", *speed, "Host time, ms"], rows))
        head = ["Workload", "Peak MiB", "Cold first step, s", "Warm first step, s", "Loss error"]
        rows = [_resources(name, row) for name, row in steps.items()]
        parts.append(table([*head, "Gradient error (baseline's)"], rows))
    if results["kernels"]:
        rows = [_speed(name, row, on_cuda) for name, row in results["kernels"].items()]
        parts.append(table(["Kernel", *speed], rows))
    for name, row in steps.items():
        sides = {f"{name} on OpenCL": row["ours"], f"{name}, baseline": row["baseline"]}
        parts += [_profile(title, side) for title, side in sides.items() if "profile" in side]
    return "\n\n".join([*parts, *results["failures"]])


def plot(results: Figures, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = {f"{name} step": row for name, row in results["workloads"].items()} | results["kernels"]
    figure = Figure((8, 1.2 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["#f0b35a" if name.endswith(" step") else "#93b7dd" for name in rows]
    bars = axes.barh(list(rows), [ratio(row) for row in rows.values()], color=colours)
    axes.bar_label(bars, fmt="%.2f", label_type="center", fontsize=8)
    if results["baseline"].startswith("CUDA"):
        targets = [row["target"] or math.nan for row in rows.values()]
        axes.plot(targets, list(rows), "|", color="#b3261e", markersize=10, label="at most")
        axes.legend(loc="lower right")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.tick_params(labelsize=8)
    axes.set_xlabel(f"Time on OpenCL ÷ time of {results['baseline']}")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "opshim"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
