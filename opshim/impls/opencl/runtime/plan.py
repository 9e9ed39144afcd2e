"""A recorded call in the form that is quickest to run again."""

from collections.abc import Callable
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from opshim.impls.opencl.runtime.context import Runtime, Space
from opshim.impls.opencl.runtime.pool import Block
from opshim.impls.opencl.runtime.recording import Recording

_memory_of = attrgetter("memory")


class Unplannable(Exception):
    """The call cannot be keyed, or cannot be repeated from its recording."""


class _View(NamedTuple):
    """A result that lies in a block which the call allocated."""

    slot: int
    layout: tuple[Any, ...]  # dtype, offset, shape and strides
    #: On the embedded device: makes it from the block, or from the block's first result.
    make: Callable[[Any], Tensor] | None


class _Argument(NamedTuple):
    position: int


class Plan:
    """A recording in which blocks are slots: first the arguments' blocks, then the call's own."""

    def __init__(
        self,
        runtime: Runtime,
        recording: Recording,
        tensors: list[Any],
        blocks: list[Any],
        result: Any,
        consumes: bool = False,
    ) -> None:
        """One that `consumes` empties a run's `given`, and drops each block after its last use."""
        self._consumes = consumes
        if None in blocks:
            raise Unplannable
        # `outline` is in a cycle, so it must refer to nothing that keeps a block alive.
        given, fresh = len(blocks), recording.fresh
        self._checks_indices = recording.checks_indices
        self._constants = constants = recording.constants
        slots = {block.serial: slot for slot, block in enumerate(blocks)}
        own = [serial for serial in recording.fresh if serial not in constants]
        slots.update({serial: given + i for i, serial in enumerate(own)})
        # A run keeps one list: each slot's buffer, then these, from which a launch picks its own.
        self._fixed: list[Any] = [None] * len(own)

        kept: dict[int, tuple[Any, ...]] = {}
        positions = {id(tensor): i for i, tensor in enumerate(tensors)}
        maker = getattr(runtime.space, "maker", None)

        def outline(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return (list if isinstance(value, list) else tuple)(map(outline, value))
            if not isinstance(value, Tensor):
                return value
            if id(value) in positions:
                return _Argument(positions[id(value)])
            block = runtime.space.block_of(value)
            if block is None or value.is_conj() or value.is_neg():
                raise Unplannable
            if slots.get(block.serial, -1) < given:
                raise Unplannable
            layout = (value.dtype, value.storage_offset(), tuple(value.shape), value.stride())
            make = maker and maker(fresh[block.serial], layout, kept.get(block.serial))
            kept.setdefault(block.serial, layout)
            return _View(slots[block.serial], layout, make)

        self._result = outline(result)

        def allocation(serial: int) -> tuple[int, int, int]:
            nbytes = recording.fresh[serial]
            return slots[serial], runtime.pool.size_for(nbytes), nbytes

        places: dict[int, int] = {}

        def fixed(value: Any) -> int:
            if id(value) not in places:
                places[id(value)] = given + len(self._fixed)
                self._fixed.append(value)
            return places[id(value)]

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
                elif consumes and serial not in constants:
                    last[serial] = step
        self._unwritten = [allocation(serial) for serial in kept if serial not in first]
        self._steps = []
        for step, launch in enumerate(recording.launches):
            used = dict.fromkeys(serial for _, serial in launch.blocks)
            picks = [*map(fixed, launch.objects)]
            for index, s in launch.blocks:
                picks += fixed(index), fixed(constants[s].memory) if s in constants else slots[s]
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
                    itemgetter(*picks) if picks else lambda _: (),
                    varying,
                    [slots[s] for s in used if last.get(s) == step and s not in kept],
                )
            )

    def run(self, runtime: Runtime, space: Space, tensors: list[Any], given: dict[Any, int]) -> Any:
        pool = runtime.pool
        memories = [*map(_memory_of, given), *self._fixed]
        blocks: dict[int, Any] = {}
        if self._consumes:
            blocks.update(enumerate(given))
            given.clear()
        for slot, size, nbytes in self._unwritten:
            blocks[slot] = Block(pool.take(size), nbytes, pool)
        for taken, kernel, grid, group, at, values, pick, varying, freed in self._steps:
            for slot, size, nbytes in taken:
                block = blocks[slot] = Block(pool.take(size), nbytes, pool)
                memories[slot] = block.memory
                del block
            for index, position, start, end in varying:
                values += (index, tensors[position].data[start:end])
            runtime.enqueue(kernel, grid, group, values, pick(memories), at)
            for slot in freed:
                blocks[slot] = memories[slot] = None
        if self._checks_indices:
            runtime.may_have_failed = True
        result = self._result
        if type(result) is _View and result.make:
            return result.make(blocks[result.slot])
        return _rebuild(result, space, tensors, blocks)


def _rebuild(outline: Any, space: Space, tensors: list[Any], blocks: dict[int, Any]) -> Any:
    kind = type(outline)
    if kind is _View:
        slot, layout, make = outline
        held = blocks[slot]
        is_first = type(held) is Block  # Results that share a block must share its storage.
        if make:
            tensor = make(held)
        else:
            tensor = space.tensor(
                space.storage(held) if is_first else held.untyped_storage(), *layout
            )
        if is_first:
            blocks[slot] = tensor
        return tensor
    if kind is _Argument:
        return tensors[outline.position]
    if kind is tuple or kind is list:
        return kind([_rebuild(part, space, tensors, blocks) for part in outline])
    return outline
