"""The plan of a compiled graph: fused launches with their arguments set, and memory laid out once."""

from __future__ import annotations

import logging
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opshim._base.errors import Declined
from opshim.impls.opencl.fusion import emission, scheduling
from opshim.impls.opencl.fusion.capture import Capture
from opshim.impls.opencl.runtime import seeds
from opshim.impls.opencl.runtime.context import current
from opshim.impls.opencl.runtime.pool import Block
from opshim.impls.opencl.runtime.recording import Launch, Recording
from opshim.impls.opencl.runtime.replay import Unplannable, _describe

_log = logging.getLogger(__name__)


def plan_store() -> dict[Any, Any]:
    return {}


class Arguments(NamedTuple):
    """What a plan must know of a call's tensors, without keeping them alive."""

    serials: list[int]
    layouts: list[tuple[Any, ...]]


class Call:
    def __init__(self, values: list[Any], settings: Hashable) -> None:
        key: list[Any] = [settings, torch.get_default_dtype()]
        key.append(torch.are_deterministic_algorithms_enabled())
        self.tensors: list[Any] = []
        self.blocks: dict[Any, int] = {}
        _describe(values, current().space.block_of, key, self.tensors, self.blocks)
        is_lazy = any(map(Tensor.is_conj, self.tensors)) or any(map(Tensor.is_neg, self.tensors))
        if is_lazy or None in self.blocks:
            raise Unplannable
        self.key = tuple(key)

    def release(self) -> Arguments:
        found = Arguments([b.serial for b in self.blocks], [*map(_layout, self.tensors)])
        self.tensors.clear()
        self.blocks.clear()
        return found


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    block = current().space.block_of(tensor)
    if block is None or tensor.is_conj() or tensor.is_neg():
        raise Unplannable
    return block.serial, tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


class GraphPlan:
    def __init__(self, capture: Capture, arguments: Arguments, results: list[Any]) -> None:
        runtime = current()
        slots = {serial: slot for slot, serial in enumerate(arguments.serials)}
        self._tensors: list[Any] = []
        self._borrowed: list[int] = []
        kept: dict[int, int] = {}

        def outline(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return [outline(each) for each in value]
            if not isinstance(value, Tensor):
                return (value,)
            serial, *layout = _layout(value)
            if serial in slots:
                position = next(i for i, each in enumerate(arguments.layouts) if each[0] == serial)
                self._tensors.append((True, len(self._borrowed), layout))
                self._borrowed.append(position)
            elif serial in capture.fresh and serial not in capture.constants:
                self._tensors.append((False, kept.setdefault(serial, len(kept)), layout))
            else:
                raise Unplannable
            return len(self._tensors) - 1

        self._result = outline(results)
        recording: Recording = capture
        try:
            steps = scheduling.fuse(capture.steps, set(slots), set(kept))
            recording = emission.record(steps, capture)
        except Declined as reason:
            _log.warning("a compiled graph is replayed without fusion: %s", reason)
        _log.debug("fused %d launches into %d", len(capture.launches), len(recording.launches))
        self._checks = recording.checks_indices
        self._constants = constants = recording.constants
        self._seeds = len(capture.seeds)
        seed_at = {id(seed): 16 * i for i, seed in enumerate(capture.seeds)}
        last = {s: i for i, launch in enumerate(recording.launches) for _, s in launch.blocks}
        count = len(slots)
        idle: dict[int, list[int]] = {}
        sizes: dict[int, int] = {}
        takes: list[list[Any]] = [[] for _ in range(len(recording.launches) + 1)]
        ends = {slots[s]: last.get(s, -1) for s in slots}

        def place(serial: int, step: int) -> None:
            nonlocal count
            size = runtime.pool.size_for(recording.fresh[serial])
            if idle.get(size):
                slots[serial] = idle[size].pop()
            else:
                slots[serial], sizes[count], count = count, size, count + 1
                takes[step].append((slots[serial], size))
            ends[slots[serial]] = last.get(serial, -1)

        for step, launch in enumerate(recording.launches):
            used = dict.fromkeys(s for _, s in launch.blocks if s not in constants)
            for serial in used:
                if serial not in slots:
                    if serial not in recording.fresh:
                        raise Unplannable
                    place(serial, step)
            for serial in used:
                if last[serial] == step and serial not in kept and slots[serial] in sizes:
                    idle.setdefault(sizes[slots[serial]], []).append(slots[serial])
        idle.clear()
        for serial in kept:
            if serial not in slots:
                place(serial, -1)
        self._kept = [(slots[serial], recording.fresh[serial]) for serial in kept]
        for slot, _ in self._kept:
            del ends[slot]
        frees: list[list[int]] = [[] for _ in takes]
        for slot, step in ends.items():
            frees[step].append(slot)
        self._count, self._unwritten = count, takes[-1]
        self._steps = []
        for launch, taken, freed in zip(recording.launches, takes, frees, strict=False):
            kernel = runtime._cl.Kernel(launch.kernel.program, launch.kernel.function_name)
            kernel._set_arg_buf_multi(launch.values)
            tables = [(i, constants[s].memory) for i, s in launch.blocks if s in constants]
            kernel._set_arg_multi(launch.objects + sum(tables, ()))
            bound = [(i, slots[s]) for i, s in launch.blocks if s not in constants]
            varying = [
                (i, at + part.start, at + part.start + len(part.data))
                for i, part in launch.varying
                if (at := seed_at.get(id(part.whole or part))) is not None
            ]
            flags = launch.objects if any(o is runtime.error_flag for o in launch.objects) else ()
            addresses = operator.itemgetter(*(slot for _, slot in bound))
            self._steps.append(
                [taken, kernel, *launch[1:4], flags, bound, addresses, varying, freed, None]
            )

    def run(self, call: Call) -> list[Any]:
        runtime = current()
        pool, space, enqueue = runtime.pool, runtime.space, runtime.enqueue
        borrowed = [call.tensors[position] for position in self._borrowed]
        blocks: list[Any] = [*call.blocks, *[None] * (self._count - len(call.blocks))]
        pointers = [block and block.pointer for block in blocks]
        call.tensors.clear()
        call.blocks.clear()
        drawn = seeds.draw(self._seeds) if self._seeds else b""
        with runtime._lock:
            for step in self._steps:
                taken, kernel, grid, group, at, objects, bound, addresses, varying, freed, known = (
                    step
                )
                for slot, size in taken:
                    block = blocks[slot] = Block(pool.take(size), size, pool)
                    pointers[slot] = block.pointer
                if (now := addresses(pointers)) != known:
                    step[-1] = None
                    for index, slot in bound:
                        objects += (index, blocks[slot].memory)
                values = ()
                for index, start, end in varying:
                    values += (index, drawn[start:end])
                enqueue(kernel, grid, group, values, objects, at)
                step[-1] = now
                for slot in freed:
                    blocks[slot] = None
        runtime.may_have_failed |= self._checks
        for slot, size in self._unwritten:
            blocks[slot] = Block(pool.take(size), size, pool)
        storages = []
        for slot, nbytes in self._kept:
            blocks[slot].nbytes = nbytes
            storages.append(space.storage(blocks[slot]))
        tensors = [
            _view(borrowed[i], *layout) if is_view else space.tensor(storages[i], *layout)
            for is_view, i, layout in self._tensors
        ]
        return _rebuild(self._result, tensors)


def _view(base: Tensor, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> Tensor:
    if dtype is base.dtype:
        return base.as_strided(shape, strides, offset)
    return current().space.tensor(base.untyped_storage(), dtype, offset, shape, strides)


def _rebuild(outline: list[Any], tensors: list[Tensor]) -> list[Any]:
    return [
        tensors[each]
        if type(each) is int
        else each[0]
        if type(each) is tuple
        else _rebuild(each, tensors)
        for each in outline
    ]
