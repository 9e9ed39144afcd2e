"""Seeds for random kernels: 128 bits for each call, drawn from a generator of the CPU."""

import struct
from typing import Any

import torch

from opshim.impls.opencl.runtime.context import no_replay, state
from opshim.impls.opencl.runtime.recording import Varying

_SEED = struct.Struct("2q")
_CPU = torch.device("cpu")


def draw(count: int, generator: Any = None) -> list[Varying]:
    """The same seeds as so many single draws would give."""
    if not count:
        return []
    words = torch.empty(count, 2, dtype=torch.int64, device=_CPU).random_(generator=generator)
    return [Varying(_SEED.pack(*pair)) for pair in words.tolist()]


def seed(generator: Any = None) -> Varying:
    """A kernel's argument. Only a compiled graph's plan knows to draw it again."""
    drawn, recording = draw(1, generator)[0], state.recording
    if recording is None or recording.seeds is None or generator is not None:
        no_replay()
    else:
        recording.seeds.append(drawn)
    return drawn
