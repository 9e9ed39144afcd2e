"""The plan of a compiled graph: fused launches, in memory that is laid out once."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Set
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from opshim._base.errors import Declined
from opshim._torch.arguments import map_tensors, tensors_in
from opshim.impls.opencl.fusion import emission, scheduling
from opshim.impls.opencl.fusion.capture import Capture
from opshim.impls.opencl.runtime import seeds
from opshim.impls.opencl.runtime.context import current
from opshim.impls.opencl.runtime.memory import block_of
from opshim.impls.opencl.runtime.plan import Unplannable, plan_of
from opshim.impls.opencl.runtime.recording import Recording
from opshim.impls.opencl.runtime.replay import look_up

_log = logging.getLogger(__name__)


class Call:
    """A call's tensors, and the key that is equal for the calls that one plan serves."""

    def __init__(self, values: tuple[Any, ...], settings: Hashable) -> None:
        signature, self.tensors, self.blocks = look_up(current(), None, values, {})
        is_lazy = any(map(Tensor.is_conj, self.tensors)) or any(map(Tensor.is_neg, self.tensors))
        if is_lazy or None in self.blocks:
            raise Unplannable
        self.key = signature, settings, torch.are_deterministic_algorithms_enabled()

    def release(self) -> dict[int, int]:
        """Lets go of the tensors. Returns each block's number, with its first tensor's position."""
        found = {block.serial: position for block, position in self.blocks.items()}
        self.tensors.clear()
        self.blocks.clear()
        return found


class Origin(NamedTuple):
    """What the graph says of a result that views an argument, and its memory cannot tell."""

    #: As a view of another argument on that memory, it would get only that one's gradient.
    position: int | None
    is_detached: bool


@dataclass(frozen=True)
class _ViewOfArgument:
    position: int
    is_detached: bool
    dtype: torch.dtype
    geometry: tuple[Any, ...]  # shape, strides and offset

    def of(self, base: Tensor) -> Tensor:
        # A true view, so that autograd still notices a later write to the argument.
        if self.dtype is base.dtype:
            view = base.as_strided(*self.geometry)
            return view.detach() if self.is_detached else view
        shape, strides, offset = self.geometry
        return current().space.tensor(base.untyped_storage(), self.dtype, offset, shape, strides)


class GraphPlan:
    def __init__(
        self,
        capture: Capture,
        arguments: dict[int, int],
        results: list[Any],
        origins: list[Origin],
    ) -> None:
        """`arguments` is what `Call.release` gave. `origins` has one for each result."""
        self._positions: set[int] = set()

        def outline(origin: Origin, tensor: Tensor) -> Any:
            position = arguments.get(block_of(tensor).serial)
            if position is None or tensor.is_conj() or tensor.is_neg():
                return tensor
            position = position if origin.position is None else origin.position
            self._positions.add(position)
            geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
            return _ViewOfArgument(position, origin.is_detached, tensor.dtype, geometry)

        pairs = zip(origins, results, strict=True)
        results = [map_tensors(partial(outline, origin), result) for origin, result in pairs]
        kept = {block_of(tensor).serial for tensor in tensors_in(results)}
        recording: Recording = capture
        try:
            recording = emission.record(
                scheduling.fuse(capture.steps, set(arguments), kept), capture
            )
        except Declined as reason:
            _log.warning("a compiled graph is replayed without fusion: %s", reason)
        _log.debug("fused %d launches into %d", len(capture.launches), len(recording.launches))
        _reuse_buffers(recording, kept)
        self.weight, self._seeds = recording.weight, len(capture.seeds)
        blocks = [SimpleNamespace(serial=serial, nbytes=0) for serial in arguments]
        self._plan = plan_of(current(), recording, capture.seeds, blocks, results, consumes=True)

    def run(self, call: Call) -> list[Any]:
        """It empties `call`, so that a saved tensor is freed after its last use."""
        runtime = current()
        bases = {position: call.tensors[position] for position in self._positions}
        call.tensors.clear()
        results = self._plan(runtime, runtime.space, seeds.draw(self._seeds), call.blocks)
        if not bases:
            return results
        return map_aggregate(
            results, lambda x: x.of(bases[x.position]) if type(x) is _ViewOfArgument else x
        )


def _reuse_buffers(recording: Recording, kept: Set[int]) -> None:
    """Gives one number, and so one buffer, to blocks of a size that are never alive together."""
    size_for, fresh = current().pool.size_for, recording.fresh
    own = fresh.keys() - recording.constants.keys()
    first: dict[int, int] = {}
    for step, launch in enumerate(recording.launches):
        for _, serial in launch.blocks:
            first.setdefault(serial, step)
    # Backwards, so that a buffer is named after its last user, which may be a result.
    names = {serial: serial for serial in kept}
    idle: dict[int, list[int]] = {}
    for step, launch in reversed(list(enumerate(recording.launches))):
        used = dict.fromkeys(serial for _, serial in launch.blocks if serial in own)
        for serial in used:
            if serial not in names:
                spare = idle.get(size_for(fresh[serial]))
                names[serial] = spare.pop() if spare else serial
        for serial in used:
            if first[serial] == step:
                idle.setdefault(size_for(fresh[serial]), []).append(names[serial])
        blocks = tuple((index, names.get(serial, serial)) for index, serial in launch.blocks)
        recording.launches[step] = launch._replace(blocks=blocks)
