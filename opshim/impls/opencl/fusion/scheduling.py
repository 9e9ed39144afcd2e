"""Decides which loops share a launch.

Dependencies are tracked by block. A graph is functional, so nearly every block is written once.
"""

import collections
import math
import re
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace

from opshim.impls.opencl.fusion.pruning import without_dead_stores
from opshim.impls.opencl.fusion.reindexing import align, distinct_points
from opshim.impls.opencl.fusion.steps import Access, Step, accesses_in
from opshim.impls.opencl.runtime.dtypes import c_type

# OpenCL promises 1 KB of kernel arguments, and an operand takes 52 bytes of it.
_MOST_OPERANDS = 14
_MOST_NUMBERS = 20
_MOST_STATEMENTS = 24
# A fold keeps a part of the row in registers for each operand.
_MOST_IN_A_FOLD = 6
# A loop that runs later keeps its inputs alive for longer, so it moves by at most this many ops.
_FARTHEST = 32
# Division, and functions that cost more than loading their result.
_COSTLY = re.compile(r"/|\b(?!(?:maximum|minimum|fabs|isnan|IS_NAN|LIT)\b)\w+\(")


def fuse(steps: Sequence[Step], arguments: Set[int], results: Set[int]) -> list[Step]:
    """Fewer steps that leave the same values in the blocks of the arguments and the results."""
    schedule = _Schedule(steps, arguments, arguments | results)
    for position in range(len(steps)):
        schedule.visit(position)
    return without_dead_stores(filter(None, schedule.steps), schedule.kept)


class _Schedule:
    def __init__(self, steps: Sequence[Step], arguments: Set[int], kept: Set[int]) -> None:
        self.arguments, self.kept = arguments, kept
        self.steps: list[Step | None] = [None] * len(steps)
        #: The positions of the steps that read and write each block.
        self._readers: dict[int, set[int]] = collections.defaultdict(set)
        self._writers: dict[int, set[int]] = collections.defaultdict(set)
        self._latest_scalar = -1
        for position, step in enumerate(steps):
            self._put(position, step)

    def _put(self, position: int, step: Step | None) -> None:
        for each, change in ((self.steps[position], set.discard), (step, set.add)):
            for block in each.reads if each else ():
                change(self._readers[block], position)
            for block in each.writes if each else ():
                change(self._writers[block], position)
        self.steps[position] = step

    def _at(self, position: int) -> Step:
        step = self.steps[position]
        assert step is not None
        return step

    def visit(self, position: int) -> None:
        while any(self._pull(position, access) for access in _inputs(self._at(position))):
            pass
        step = self._at(position)
        if not step.is_pointwise or any(self._push(position, access) for access in _inputs(step)):
            return
        if step.points == 1 and not self._gather(position):
            self._latest_scalar = position

    def _producer(self, position: int, access: Access) -> int | None:
        return max((p for p in self._writers[access.block] if p < position), default=None)

    def _may_cross(self, step: Step, first: int, last: int, moves: bool = True) -> bool:
        """Whether the steps between two positions leave it free to run at either."""
        written = {access.block for access in step.accesses() if access.stores}
        others = [self._writers[block] for block in step.reads | written]
        others += [self._readers[block] for block in step.writes] if moves else []
        return not any(first < other < last for positions in others for other in positions)

    def _pull(self, position: int, theirs: Access) -> bool:
        """Computes an input where it is used. Its producer moves here, or is left to die."""
        origin = self._producer(position, theirs)
        if origin is None or not (producer := self._at(origin)).is_pointwise:
            return False
        consumer = self._at(position)
        if consumer.op - producer.op > _FARTHEST and not producer.reads <= self.arguments:
            return False
        for own in producer.traffic[1]:
            if own.block != theirs.block or (producer.reads and _transposes(own, consumer, theirs)):
                continue
            if (aligned := align(producer, own, consumer, theirs)) is None:
                continue
            guest, host = aligned
            once = distinct_points(consumer.shape, theirs) == consumer.points
            can_store = host.fold is None or bool(host.fold.apply)
            if once and can_store and consumer.points == producer.points:
                fused = host.changed(before=guest.before + host.before)
                if self._may_cross(producer, origin, position) and _is_sound(fused):
                    self._put(origin, None)
                    self._put(position, fused)
                    return True
            if self._is_worth_repeating(origin, position, once):
                copies = tuple(replace(each, stored=frozenset()) for each in guest.before)
                fused = host.changed(before=copies + host.before)
                if self._may_cross(producer, origin, position, False) and _is_sound(fused):
                    self._put(position, fused)
                    return True
        return False

    def _is_worth_repeating(self, origin: int, position: int, once: bool) -> bool:
        producer = self._at(origin)
        if producer.reads & producer.writes or any(each.checks for each in producer.before):
            return False
        if not once and any(_COSTLY.search(each.body) for each in producer.before):
            return False
        readers = {p for block in producer.writes for p in self._readers[block]}
        return not producer.reads or (readers == {position} and not producer.writes & self.kept)

    def _push(self, position: int, own: Access) -> bool:
        """Moves a pointwise loop into the loop that makes its input."""
        origin, consumer = self._producer(position, own), self._at(position)
        if origin is None or not self._may_cross(consumer, origin, position):
            return False
        producer = self._at(origin)
        for part, theirs in _outputs(producer):
            if theirs.block != own.block or _transposes(theirs, consumer, own):
                continue
            points = producer.points
            if producer.fold and part == "after_finish":
                points //= math.prod(producer.shape[d] for d in producer.fold.dims)
            if not distinct_points(producer.shape, theirs) == points == consumer.points:
                continue
            if (aligned := align(consumer, own, producer, theirs)) is not None:
                guest, host = aligned
                fused = host.changed(**{part: getattr(host, part) + guest.before})
                if _is_sound(fused):
                    self._put(position, None)
                    self._put(origin, fused)
                    return True
        return False

    def _gather(self, position: int) -> bool:
        """Lets loops of one point share a launch, as the counters of batch norms do."""
        origin, step = self._latest_scalar, self._at(position)
        earlier = self.steps[origin] if origin >= 0 else None
        if earlier is None or not self._may_cross(step, origin, position):
            return False
        first, second = (s.moved((), lambda a: a._replace(strides=())) for s in (earlier, step))
        fused = first.changed(before=first.before + second.before)
        if not _is_sound(fused):
            return False
        self._put(position, None)
        self._put(origin, fused)
        return True


def _inputs(step: Step) -> list[Access]:
    """The loads that a statement in front of the loop's own could replace."""
    groups = [each.arguments for each in step.before] + ([step.fold.inner] if step.fold else [])
    places = {a.place for arguments in groups for a in accesses_in(arguments) if a.role == "read"}
    return [access for access in step.traffic[0] if access.place in places]


def _outputs(step: Step) -> Iterable[tuple[str, Access]]:
    """Each result that statements may follow, with the part of the step that they would join."""
    parts = {"before": [each.arguments for each in step.before]}
    if (fold := step.fold) is not None:
        at_points = [*parts["before"], fold.inner, *(s.arguments for s in step.after_apply)]
        parts = {
            "after_apply": at_points if fold.apply else [],
            "after_finish": [fold.outer, *(each.arguments for each in step.after_finish)],
        }
    stored = {access.place for access in step.traffic[1]}
    for part, groups in parts.items():
        for access in (a for arguments in groups for a in accesses_in(arguments)):
            if access.role in ("write", "update") and access.place in stored:
                yield part, access


def _transposes(written: Access, consumer: Step, read: Access) -> bool:
    """Whether the consumer's neighbouring work-items read elements that were written far apart."""
    lead = accesses_in(consumer.fold.inner)[0] if consumer.fold else consumer.traffic[1][0]
    strides = [(stride, dim) for dim, stride in enumerate(lead.strides) if stride]
    nearest = min(filter(None, written.strides), default=0)
    return bool(strides) and read.strides[min(strides)[1]] > nearest


def _is_sound(step: Step) -> bool:
    """Whether one kernel can do all of it, with no work-item waiting on another's store."""
    (loaded, stored), fold, statements = step.traffic, step.fold, step.statements
    places = {access.block: access.place for access in stored}
    if any(places.get(access.block, access.place) != access.place for access in step.accesses()):
        return False
    if fold is not None:
        # Its pointers are `restrict`, and it reads a row more than once.
        plain = [access for access in loaded if access.role != "target"]
        along = [a for a in plain if any(a.strides[d] for d in fold.dims)]
        if len(along) > _MOST_IN_A_FOLD or any(access.block in places for access in plain):
            return False
    parts = step.parts
    helpers = sorted({part.helpers for part in parts}, key=len)
    types = {c_type(part.compute).compute for part in parts if part.helpers or part is fold}
    numbers = sum(isinstance(v, (int, bytes)) for s in statements for v in s.arguments.values())
    return (
        len(types) <= 1
        and all(map(helpers[-1].startswith, helpers))
        and len({part.checks for part in parts} - {None}) <= 1
        and len(loaded) + len(stored) <= _MOST_OPERANDS
        and len(statements) <= _MOST_STATEMENTS
        and numbers <= _MOST_NUMBERS
    )
