"""Launch plans: a call's allocations and launches are recorded once, then replayed.

What a kernel function does depends only on its arguments' metadata. So a later call with the same
metadata needs none of its Python, nor that of the torch ops it called: only new buffers and the
same launches.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opshim._torch.autocast import outside_autocast
from opshim.impls.opencl.runtime.context import Direct, Runtime, Space, current, state
from opshim.impls.opencl.runtime.pool import Block
from opshim.impls.opencl.runtime.recording import Recording, Varying

# For each function. Arguments that never repeat must not make memory grow.
_MAX_PLANS = 2048
_MAX_LAUNCHES = 1 << 14
_SEEN_ONCE = object()
_ENABLED = os.environ.get("OPSHIM_OPENCL_REPLAY") != "0"
_PLAIN = frozenset(
    {int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_all_plans: list[dict[Any, Any]] = []


class Unplannable(Exception):
    """The call cannot be keyed, or cannot be repeated from its recording."""


def forget_plans() -> None:
    for plans in _all_plans:
        plans.clear()


def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a kernel function so that calls which repeat an earlier one are replayed."""
    function = outside_autocast(function)
    plans: dict[Any, Any] = {}
    _all_plans.append(plans)
    launches = 0
    default_dtype = torch.get_default_dtype

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal launches
        if state.recording is not None:
            return function(*args, **kwargs)
        if state.direct is not None:
            return _run_directly(plans, state.direct, args, kwargs)
        runtime = current()
        key: list[Any] = [runtime, default_dtype(), *kwargs]
        tensors: list[Any] = []
        blocks: dict[Any, int] = {}
        values = (*args, *kwargs.values()) if kwargs else args
        try:
            _describe(values, runtime.space.block_of, key, tensors, blocks)
        except Unplannable:
            return function(*args, **kwargs)
        signature = tuple(key)
        plan = plans.get(signature)
        if type(plan) is Plan:
            return plan.run(runtime, runtime.space, tensors, blocks)
        if plan is False or not _ENABLED:
            return function(*args, **kwargs)
        # Many signatures never come back, so the first call leaves only its hash.
        if plans.pop(hash(signature), None) is not _SEEN_ONCE:
            if len(plans) >= _MAX_PLANS:
                plans.clear()
            plans[hash(signature)] = _SEEN_ONCE
            return function(*args, **kwargs)

        state.recording = recording = Recording()
        try:
            result = function(*args, **kwargs)
        finally:
            state.recording = None
        launches += len(recording.launches)
        if launches > _MAX_LAUNCHES:
            plans.clear()
            launches = len(recording.launches)
        plans[signature] = False
        after: list[Any] = [runtime, default_dtype(), *kwargs]
        blocks_after: dict[Any, int] = {}
        _describe(values, runtime.space.block_of, after, [], blocks_after)
        # An `out=` argument that was resized cannot be replayed.
        if recording.replayable and after == key and blocks_after == blocks:
            try:
                plans[signature] = Plan(runtime, recording, tensors, list(blocks), result)
            except Unplannable:
                return result
            if recording.constants:
                runtime.pool.caches[id(plans)] = plans
        return result

    return call


def _run_directly(plans: dict[Any, Any], space: Direct, args: Any, kwargs: Any) -> Any:
    """Replay on a backend's tensors a plan that was recorded on their meta tensors."""
    runtime = current()
    key: list[Any] = [runtime, torch.get_default_dtype(), *kwargs]
    tensors: list[Any] = []
    blocks: dict[Any, int] = {}
    _describe((*args, *kwargs.values()), space.block_of, key, tensors, blocks)
    plan = plans.get(tuple(key))
    if type(plan) is not Plan:
        raise Unplannable
    space.wait()
    return plan.run(runtime, space, tensors, blocks)


def _describe(
    values: Sequence[Any],
    block_of: Callable[[Tensor], Block | None],
    key: list[Any],
    tensors: list[Any],
    blocks: dict[Any, int],
) -> None:
    """Adds the values' metadata to `key`, and collects their distinct blocks.

    `tensors` receives the device tensors and the `Varying` arguments.
    """
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            key.append(value)
        elif isinstance(value, Tensor):
            if value.is_cpu:
                if value.dim():
                    raise Unplannable
                key += (Tensor, value.dtype, repr(value.item()))
                continue
            tensors.append(value)
            slot = blocks.setdefault(block_of(value), len(blocks))
            key += (value.shape, value.stride(), value.storage_offset(), value.dtype, slot)
        elif kind is float or kind is bool:
            # 1, 1.0 and True are equal as keys, and so are 0.0 and -0.0; NaN equals nothing.
            key += (kind, value if value and value == value else repr(value))
        elif isinstance(value, (list, tuple)):
            key += (list, len(value))
            _describe(value, block_of, key, tensors, blocks)
        elif isinstance(value, Varying):
            tensors.append(value)
            key += (kind, len(value.data))
        else:
            raise Unplannable


class _View(NamedTuple):
    """A result that lies in a block which the call allocated."""

    slot: int
    layout: tuple[Any, ...]  # dtype, offset, shape and strides


class _Argument(NamedTuple):
    position: int


class Plan:
    """A recording in which blocks are slots: first the arguments' blocks, then the call's own."""

    def __init__(
        self,
        runtime: Runtime,
        recording: Recording,
        tensors: list[Any],
        blocks: list[Block | None],
        result: Any,
    ) -> None:
        self._checks_indices = recording.checks_indices
        self._constants = constants = recording.constants
        slots = {block.serial: slot for slot, block in enumerate(blocks) if block is not None}
        own = [serial for serial in recording.fresh if serial not in constants]
        slots.update({serial: len(blocks) + i for i, serial in enumerate(own)})
        self._spare = [None] * len(own)

        kept: dict[int, None] = {}
        positions = {id(tensor): i for i, tensor in enumerate(tensors)}

        def outline(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return (list if isinstance(value, list) else tuple)(map(outline, value))
            if not isinstance(value, Tensor):
                return value
            if id(value) in positions:
                return _Argument(positions[id(value)])
            block = runtime.space.block_of(value)
            if block is None or block.serial not in own or value.is_conj() or value.is_neg():
                raise Unplannable
            kept[block.serial] = None
            layout = (value.dtype, value.storage_offset(), tuple(value.shape), value.stride())
            return _View(slots[block.serial], layout)

        self._result = outline(result)

        def allocation(serial: int) -> tuple[int, int, int]:
            nbytes = recording.fresh[serial]
            return slots[serial], runtime.pool.size_for(nbytes), nbytes

        # A block is taken just before its first launch, and a temporary freed after its last.
        first: dict[int, int] = {}
        last: dict[int, int] = {}
        for step, launch in enumerate(recording.launches):
            for _, serial in launch.blocks:
                if serial not in slots and serial not in constants:
                    raise Unplannable
                if serial in recording.fresh and serial not in constants:
                    first.setdefault(serial, step)
                    last[serial] = step
        self._unwritten = [allocation(serial) for serial in kept if serial not in first]
        self._steps = []
        for step, launch in enumerate(recording.launches):
            used = dict.fromkeys(serial for _, serial in launch.blocks)
            tables = [(i, constants[s].memory) for i, s in launch.blocks if s in constants]
            # Bytes that are not this call's own arguments were made from its metadata.
            varying = [
                (i, positions[id(part.whole or part)], part.start, part.start + len(part.data))
                for i, part in launch.varying
                if id(part.whole or part) in positions
            ]
            self._steps.append(
                (
                    [allocation(s) for s in used if first.get(s) == step],
                    *launch[:5],
                    launch.objects + sum(tables, ()),
                    [(i, slots[s]) for i, s in launch.blocks if s not in constants],
                    varying,
                    [slots[s] for s in used if last.get(s) == step and s not in kept],
                )
            )

    def run(self, runtime: Runtime, space: Space, tensors: list[Any], given: dict[Any, int]) -> Any:
        pool = runtime.pool
        blocks: list[Any] = [*given, *self._spare]
        for slot, size, nbytes in self._unwritten:
            blocks[slot] = Block(pool.take(size), nbytes, pool)
        for taken, kernel, grid, group, at, values, objects, bound, varying, freed in self._steps:
            for slot, size, nbytes in taken:
                blocks[slot] = Block(pool.take(size), nbytes, pool)
            for index, slot in bound:
                objects += (index, blocks[slot].memory)
            for index, position, start, end in varying:
                values += (index, tensors[position].data[start:end])
            runtime.enqueue(kernel, grid, group, values, objects, at)
            for slot in freed:
                blocks[slot] = None
        if self._checks_indices:
            runtime.may_have_failed = True
        return _rebuild(self._result, space, tensors, blocks)


def _rebuild(outline: Any, space: Space, tensors: list[Any], blocks: list[Any]) -> Any:
    kind = type(outline)
    if kind is _View:
        slot, layout = outline
        storage = blocks[slot]
        if type(storage) is Block:  # results that share a block must share its storage
            storage = blocks[slot] = space.storage(storage)
        return space.tensor(storage, *layout)
    if kind is _Argument:
        return tensors[outline.position]
    if kind is tuple or kind is list:
        return kind([_rebuild(part, space, tensors, blocks) for part in outline])
    return outline
