import json
import sys

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, record_function

import opshim
from opshim.impls.opencl.runtime import context, progress
from tests.shared.whole_device import *  # noqa: F403


def test_free_memory_falls_and_a_fraction_is_a_limit(device):
    with opshim.redirect(device, report=False):
        torch.cuda.empty_cache()
        before, total = torch.cuda.mem_get_info()
        count = torch.cuda.memory_stats()["allocation.all.allocated"]
        x = torch.empty(2**20, device="cuda")
        assert total == context.current().device.global_mem_size
        assert before - torch.cuda.mem_get_info()[0] == x.nbytes
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == count + 1
        torch.cuda.set_per_process_memory_fraction(0.0)
        try:
            with pytest.raises(torch.cuda.OutOfMemoryError):
                torch.empty(2**21, device="cuda")
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_the_profiler_shows_each_kernels_time_under_its_op(device, tmp_path):
    with opshim.redirect(device, report=False):
        x = torch.ones(4096, device="cuda")
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
        with profile(activities=activities) as profiler, record_function("step"):
            y = x + x + x
        assert (y + x).cpu().unique().tolist() == [4]
    rows = {row.key: row for row in profiler.key_averages()}
    (kernel,) = (row for name, row in rows.items() if name.startswith("opencl::"))
    assert kernel.count == rows["aten::add"].count == 2
    assert kernel.self_device_time_total == pytest.approx(rows["step"].device_time_total)
    assert rows["aten::add"].device_time_total > 0 and "PythonDispatchMode" not in rows
    assert "Self OPENCL time total" in profiler.key_averages().table(sort_by="cuda_time_total")
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    assert sum(event.get("cat") == "kernel" for event in events) == 2


@pytest.mark.parametrize("terminal", [True, False])
def test_long_building_is_announced_on_a_terminal(monkeypatch, capsys, terminal):
    clock = iter(range(100))
    monkeypatch.setattr(progress, "perf_counter", lambda: next(clock))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    builds = progress.BuildProgress()
    for _ in range(8):
        with builds.building():
            pass
    lines = [line.partition(" so far")[0] for line in capsys.readouterr().err.splitlines()]
    assert lines == [f"opshim: building OpenCL kernels: {n}" for n in (2, 7) if terminal]
