"""Nothing is lost or silently wrong: threads, forks, autocast, plans' memory and a full disk."""

import copy
import errno
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import opshim
from opshim.impls.opencl.runtime import compiler
from opshim.impls.opencl.runtime.context import current
from tests.shared.safety import *  # noqa: F403


def on_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_an_index_error_waits_for_the_thread_that_caused_it(device):
    table = torch.arange(4.0).to(device)
    good, bad = (torch.tensor([index]).to(device) for index in (2, 9))
    for _ in range(4):  # The last ones are replayed.
        picked = table[bad]
        assert on_a_thread(table.tolist) == [0, 1, 2, 3]
        assert on_a_thread(lambda: table[good].item()) == 2
        with pytest.raises(IndexError, match="index 9"):
            picked.cpu()


def test_a_thread_that_never_reads_still_gets_its_index_error(device):
    table, bad = torch.arange(4.0).to(device), torch.tensor([9]).to(device)
    for _ in range(4):
        with pytest.raises(IndexError, match="index 9"):
            on_a_thread(lambda: table[bad])
        assert table.tolist() == [0, 1, 2, 3]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.parametrize("touch", [lambda x: x.cpu(), lambda x: x + x, lambda x: x.new_ones(2)])
def test_a_forked_worker_gets_an_error_at_once(device, touch):
    data = torch.arange(4.0).to(device)
    for _ in range(3):
        touch(data)
    settings = {"num_workers": 1, "timeout": 60, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader([0], collate_fn=lambda _: touch(data), **settings)
    with pytest.raises(opshim.DeviceError, match="forked"):
        list(loader)
    assert data.tolist() == [0, 1, 2, 3]


def test_freeing_a_tensor_runs_no_python_where_ctrl_c_would_be_swallowed(device):
    held, calls = [torch.empty(4, device=device)], []
    before = torch.opencl.memory_allocated()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    held.clear()
    sys.setprofile(None)
    assert not calls and torch.opencl.memory_allocated() < before


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize("create_graph", [True, False])
def test_kernels_ignore_the_callers_autocast(device, trace, create_graph):
    torch.manual_seed(0)
    lstm, x = torch.nn.LSTM(4, 4), torch.randn(3, 2, 4)
    expected = torch.autograd.grad(lstm(x)[0].sum(), lstm.weight_hh_l0)[0]
    with opshim.patch(report=False, trace=trace):
        moved = copy.deepcopy(lstm).to(device)
        for mixed in (True, True, True, False):
            loss = moved(x.to(device))[0].sum()
            with torch.autocast("opencl", dtype=torch.float16, enabled=mixed):
                (found,) = torch.autograd.grad(loss, moved.weight_hh_l0, create_graph=create_graph)
            torch.testing.assert_close(found.cpu(), expected)


def memory_held_by_plans(device):
    gc.collect()
    torch.opencl.empty_cache()
    before = torch.opencl.memory_allocated()
    for length in [*range(8000, 8010)] * 2:
        F.interpolate(torch.ones(1, 1, 50, device=device), length, mode="linear")
    return torch.opencl.memory_allocated() - before, before


def test_empty_cache_frees_what_plans_hold(device):
    held, before = memory_held_by_plans(device)
    torch.opencl.empty_cache()
    assert held > 0 and torch.opencl.memory_allocated() == before


def test_running_out_of_memory_frees_what_plans_hold(device, monkeypatch):
    held, before = memory_held_by_plans(device)
    monkeypatch.setattr(current().pool, "limit", before + held)
    assert torch.empty(held * 3 // 4, dtype=torch.uint8, device=device).numel()


def test_a_full_disk_only_costs_the_cache(monkeypatch, tmp_path):
    def full(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("OPSHIM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_NO_BINARIES", ())
    monkeypatch.setattr(Path, "write_bytes", full)
    program = compiler.build(current(), "__kernel void one(__global int* x) { *x = 1; }")
    assert program.all_kernels()[0].function_name == "one"
    assert not list((tmp_path / "opencl").iterdir())
