"""Where a device's time goes, by op."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

Row = tuple[str, str, int, float]  # op, kernel, launches, seconds


def profile(work: Callable[[], object], device: torch.device) -> list[Row]:
    rows = _opencl(work) if device.type == "opencl" else _torch(work, device)
    return sorted(rows, key=lambda row: -row[3])


def _opencl(work: Callable[[], object]) -> list[Row]:
    import pyopencl as cl

    from opshim._torch.modes import Mode
    from opshim.impls.opencl.runtime.api import current

    # Under a mode that is not opshim's own, a linear layer would not be one op.
    class Naming(Mode):
        op = ""

        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            self.op = op.name().partition(".")[0]
            return op(*args, **(kwargs or {}))

    runtime, naming = current(), Naming()
    usual = runtime.queue, runtime._enqueue
    events: dict[tuple[str, str], list[Any]] = defaultdict(list)

    def enqueue(queue: Any, kernel: Any, *sizes: Any) -> Any:
        event = usual[1](queue, kernel, *sizes)
        events[naming.op, kernel.function_name].append(event)
        return event

    runtime.finish()
    timing = cl.command_queue_properties.PROFILING_ENABLE
    runtime.queue = cl.CommandQueue(runtime.context, runtime.device, timing)
    runtime._enqueue = enqueue
    try:
        with naming:
            work()
    finally:
        runtime.finish()
        runtime.queue, runtime._enqueue = usual
    return [
        (*names, len(launches), sum(e.profile.end - e.profile.start for e in launches) / 1e9)
        for names, launches in events.items()
    ]


def _torch(work: Callable[[], object], device: torch.device) -> list[Row]:
    with torch.profiler.profile() as profiler:
        work()
    field = "self_cpu_time_total" if device.type == "cpu" else "self_device_time_total"
    ops = (row for row in profiler.key_averages() if row.key.startswith("aten::"))
    return [(op.key, "", op.count, getattr(op, field) / 1e6) for op in ops if getattr(op, field)]
