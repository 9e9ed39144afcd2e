"""Counting what was served and how, in memory that does not grow with the number of calls."""

import platform
from collections.abc import Hashable
from typing import Any, TypeVar

import torch

from opshim._base.package import __version__
from opshim._torch.modes import backward_node, graph_task, next_node_number
from opshim._torch.ops import Op
from opshim.backends.live import Backend
from opshim.backends.profile import Fault
from opshim.backends.registry import spec_of
from opshim.report import Report, Row
from opshim.routing.call_sites import IO, PHASES, Place, main_script, place, with_phase
from opshim.routing.gaps import Gap

T = TypeVar("T")
#: Looking at the stack is slow, so only an op's first calls are asked where they come from.
LOCATED_CALLS = 32
# Backward meets the first layers last, and only their nodes have a known place.
_LOCATED_BACKWARD_CALLS = 1024
_MOST_EXAMPLES = 5
_MOST_NOTES = 50
_MOST_PLACES = 8192


class Tally:
    """A row of the report while it is still being counted."""

    def __init__(self) -> None:
        self.calls = self.phases = self.bytes_copied = 0
        self.seconds = 0.0
        self.reason = self.reproduction = ""
        self.via: dict[Op, None] = {}
        self.places: list[Place] = []
        self.signatures: list[str] = []

    def add_example(self, signature: str) -> None:
        _keep(self.signatures, signature)

    def add_place(self, found: Place) -> None:
        if any(found):
            _keep(self.places, found)

    def absorb(self, other: "Tally") -> None:
        self.calls += other.calls
        self.phases |= other.phases
        self.bytes_copied += other.bytes_copied
        self.seconds += other.seconds
        self.reason = self.reason or other.reason
        self.reproduction = self.reproduction or other.reproduction
        self.via.update(other.via)
        for name in ("places", "signatures"):
            for example in getattr(other, name):
                _keep(getattr(self, name), example)


def _keep(examples: list[T], example: T) -> None:
    if example and len(examples) < _MOST_EXAMPLES and example not in examples:
        examples.append(example)


class Recorder:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        #: The faults that the run found, by op name and then by their conditions.
        self.faults: dict[str, dict[Hashable, Fault]] = {}
        #: Bytes copied only to ask the CPU whether a call that raised was valid, or to verify.
        self.checked_bytes = 0
        self._tallies: dict[tuple[str, str, str], Tally] = {}
        self._notes: dict[str, None] = {}
        self._node_places: dict[int, Place] = {}

    def tally(self, op: Op | str, status: str, route: str) -> Tally:
        key = op if isinstance(op, str) else op._name, status, route
        return self._tallies.get(key) or self._tallies.setdefault(key, Tally())

    def add(
        self, op: Op | str, gap: Gap, route: str, seconds: float, copied: int, calls: int
    ) -> Tally:
        """Count a call of a gap. Only `Router.record` may call this."""
        tally = self.tally(op, gap.status, route)
        tally.calls += calls
        tally.seconds += seconds
        tally.bytes_copied += copied
        tally.reason = tally.reason or gap.reason
        # A known phase spares the look at the stack, which alone tells saving from forward.
        tally.phases |= with_phase(0 if tally.calls <= LOCATED_CALLS else tally.phases)
        if tally.calls <= _LOCATED_BACKWARD_CALLS:
            if graph_task() != -1:
                node = backward_node()
                if node is not None and node[1] in self._node_places:
                    tally.add_place(self._node_places[node[1]])
            elif tally.calls <= LOCATED_CALLS:
                tally.add_place(place())
        return tally

    def locate_node(self) -> None:
        """Note where the newest autograd node was made, for the gaps in its backward."""
        number = next_node_number() - 1
        has_room = len(self._node_places) < _MOST_PLACES
        if has_room and number not in self._node_places and graph_task() == -1:
            self._node_places[number] = place()

    def note(self, text: str) -> None:
        if len(self._notes) < _MOST_NOTES:
            self._notes[text] = None

    def absorb(self, other: "Recorder") -> None:
        for key, tally in list(other._tallies.items()):
            self.tally(*key).absorb(tally)
        for name, found in list(other.faults.items()):
            self.faults[name] = found | self.faults.get(name, {})
        for text in list(other._notes):
            self.note(text)
        self.checked_bytes += other.checked_bytes

    def report(self, **fields: Any) -> Report:
        # Copied first, as other threads may still be counting.
        rows = [_row(key, tally) for key, tally in list(self._tallies.items()) if tally.calls]
        notes = list(self._notes)
        if self.checked_bytes:
            notes.append(
                f"{self.checked_bytes:,} bytes were copied to the CPU only to check calls there."
            )
        return Report(
            backend=self.backend.describe(),
            ops=sorted(rows, key=lambda row: row.key),
            environment=environment(),
            faults=[f.to_dict() for found in self.faults.values() for f in found.values()],
            notes=notes,
            command=["run", script] if (script := main_script()) else [],
            tracker=spec_of(self.backend.name).tracker,
            **fields,
        )


def _row(key: tuple[str, str, str], tally: Tally) -> Row:
    places = [list(found) for found in list(tally.places)]
    return Row(
        *key,
        calls=tally.calls,
        phases=[name for bit, name in PHASES.items() if tally.phases & bit],
        via=[op.name() for op in list(tally.via)],
        seconds=tally.seconds,
        bytes_copied=tally.bytes_copied,
        modules=list(dict.fromkeys(module for module, _ in places if module)),
        lines=list(dict.fromkeys(line for _, line in places if line)),
        places=places,
        io=[name for bit, name in IO.items() if tally.phases & bit],
        signatures=list(tally.signatures),
        reason=tally.reason,
        reproduction=tally.reproduction,
    )


def environment() -> dict[str, str]:
    return {
        "opshim": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
    }
