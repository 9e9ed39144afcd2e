"""Patches that overlap on one thread keep their own keywords, and leave other modes alone."""

import asyncio
from contextlib import contextmanager

import pytest
import torch
from torch.utils import _python_dispatch
from torch.utils.flop_counter import FlopCounterMode

import opshim

TRACES = pytest.mark.parametrize("trace", [True, False])


def patch(strict, trace=True):
    return opshim.patch(report=False, trace=trace, routes=["decomposition"] if strict else None)


def is_strict(device):
    try:
        torch.linalg.inv(torch.eye(2).to(device))
    except opshim.UnsupportedOpError:
        return True
    return False


@TRACES
@pytest.mark.parametrize("order", [(True, False), (False, True, False)])
def test_tasks(device, trace, order):
    async def inner():
        return is_strict(device)

    async def task(strict):
        with patch(strict, trace) as session:
            await asyncio.sleep(0)
            seen = [is_strict(device), await asyncio.create_task(inner())]
            seen.append(await asyncio.to_thread(is_strict, device))
            await asyncio.sleep(0)
        return {*seen, all(row.route != "cpu" for row in session.report.ops)}

    async def main():
        return await asyncio.gather(*map(task, order))

    assert asyncio.run(main()) == [{strict} for strict in order]


@TRACES
def test_generators(device, trace):
    def written(strict):
        with patch(strict, trace):
            while True:
                yield is_strict(device)

    @patch(True, trace)
    def decorated():
        while True:
            yield is_strict(device)

    generators = [written(True), written(False), decorated()]
    assert [next(each) for each in generators] == [True, False, True]
    for strict in (True, False):
        with patch(strict, trace):
            assert [next(each) for each in generators] == [True, False, True]
            assert is_strict(device) == strict
    for each in generators:
        each.close()


def test_a_context_manager_lends_its_patch_to_its_block(device):
    @contextmanager
    def strictly():
        with patch(True):
            yield

    with patch(False):
        with strictly():
            assert is_strict(device)
        assert not is_strict(device)


def test_an_async_generator_is_patched_and_can_be_sent_and_thrown_to(device):
    @patch(True)
    async def stream():
        sent = yield is_strict(device)
        try:
            yield sent
        except KeyError:
            yield "caught"

    async def main():
        items = stream()
        seen = [await anext(items), await items.asend(5), await items.athrow(KeyError())]
        return seen + [each async for each in items]

    assert asyncio.run(main()) == [True, 5, "caught"]


@pytest.mark.parametrize("begins_inside", [True, False])
def test_a_generators_patch_leaves_other_modes_alone(begins_inside):
    @patch(False)
    def batches():
        yield

    running = batches()
    if not begins_inside:
        next(running)
    with FlopCounterMode(display=False) as counter:
        next(running, None)
        torch.ones(4, 4) @ torch.ones(4, 4)
    torch.ones(4, 4) @ torch.ones(4, 4)
    running.close()
    assert counter.get_total_flops() == 128
    assert not _python_dispatch._get_current_dispatch_mode_stack()
    assert not _python_dispatch.is_in_torch_dispatch_mode()
