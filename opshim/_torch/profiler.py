"""Adding a device's kernel times to `torch.profiler`, which can only collect its own devices'."""

import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.autograd.profiler import profile

from opshim._base.patches import around

#: A kernel's name, and in microseconds its delay after the launch and its duration.
KernelTimes = Sequence[tuple[str, float, float]]
#: Given a function that marks a launch in the profile, times the marked launches in order.
Timer = Callable[[Callable[[str], Any]], AbstractContextManager[Any]]


def add_device(stack: ExitStack, device_type: str, timer: Timer) -> None:
    """Each launch becomes an event called `<device type>::<kernel>`, inside the op that made it."""
    prefix = f"{device_type}::"
    running: WeakKeyDictionary[profile, tuple[ExitStack, KernelTimes]] = WeakKeyDictionary()

    def mark(name: str) -> Any:
        if not torch.autograd._profiler_enabled():  # It watches only some threads.
            return None
        return torch._C._profiler._RecordFunctionFast(prefix + name)

    @around(stack, profile, "__init__")
    def construct(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
        wanted = kwargs.get("use_device")
        if wanted == device_type or (wanted == "cuda" and not torch.cuda.is_available()):
            kwargs.update(use_device=None, use_cpu=True)
        original(self, *args, **kwargs)

    @around(stack, profile, "_start_trace")
    def start(original: Callable[..., None], self: Any) -> None:
        original(self)
        timing = ExitStack()
        running[self] = timing, timing.enter_context(timer(mark))

    @around(stack, profile, "__exit__")
    def stop(original: Callable[..., Any], self: Any, *error: Any) -> Any:
        if self in running:
            timing, times = running.pop(self)
            timing.close()
            _attach(self, device_type, times)
        return original(self, *error)


def _attach(profiler: Any, device_type: str, times: KernelTimes) -> None:
    """On the instance, since a profile may well be read after the patch has closed."""
    prefix = f"{device_type}::"

    def parse(*args: Any, **kwargs: Any) -> list[Any]:
        events = type(profiler)._parse_kineto_results(profiler, *args, **kwargs)
        launches = [event for event in events if event.name.startswith(prefix)]
        launches.sort(key=lambda event: event.time_range.start)
        for event, (name, _, duration) in zip(launches, times, strict=False):
            event.append_kernel(name, 0, duration)
            event.is_legacy = True  # Or the table's total leaves it out.
        if launches and profiler.use_device is None:
            profiler.use_device = device_type
            for event in events:
                event.use_device = device_type
        # The patch's own mode would head the table, with the time of every op.
        return [event for event in events if event.name != "PythonDispatchMode"]

    def export(path: str, *args: Any, **kwargs: Any) -> None:
        type(profiler).export_chrome_trace(profiler, path, *args, **kwargs)
        if times and not str(path).endswith(".gz"):
            _add_track(Path(path), device_type, times)

    profiler._parse_kineto_results, profiler.export_chrome_trace = parse, export


def _add_track(path: Path, device_type: str, times: KernelTimes) -> None:
    trace = json.loads(path.read_bytes())
    events = trace["traceEvents"]
    starts = sorted(e["ts"] for e in events if e.get("name", "").startswith(f"{device_type}::"))
    track = {"ph": "X", "cat": "kernel", "pid": device_type, "tid": "kernels"}
    for start, (name, delay, duration) in zip(starts, times, strict=False):
        events.append({**track, "name": name, "ts": start + delay, "dur": duration})
    path.write_text(json.dumps(trace), encoding="utf-8")
