"""How far rounding alone can move a result, which is far where terms cancel.

It is measured by running the CPU again on inputs that are off in their last digits.
"""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import raise_if_signalled
from opshim.compare.tolerance import Tolerance, is_inexact, widened

_TRIALS = 4
_log = logging.getLogger(__name__)


def measure(
    run: Callable[[Callable[[Tensor], Tensor]], list[Any]], expected: list[Any]
) -> list[Tensor | None]:
    """The largest shift of each value. `run` gives the results with each input changed."""
    generator = torch.Generator().manual_seed(0)

    def shaken(tensor: Tensor) -> Tensor:
        if not is_inexact(tensor):
            return tensor
        steps = torch.randint(2, tensor.shape, generator=generator, device="cpu") * 2 - 1
        size = torch.finfo(tensor.dtype).eps * (1 if tensor.element_size() < 4 else 4)
        return (widened(tensor) * (1 + size * steps.double())).to(tensor.dtype)

    noise: list[Tensor | None] = [None] * len(expected)
    for _ in range(_TRIALS):
        try:
            trial = run(shaken)
        except (RuntimeError, IndexError) as error:
            raise_if_signalled(error)
            _log.debug("a shaken input left the op's domain: %r", error)
            continue
        for index, (moved, still) in enumerate(zip(trial, expected, strict=True)):
            if isinstance(still, Tensor) and is_inexact(still) and moved.shape == still.shape:
                shift = (widened(moved) - widened(still)).abs().nan_to_num(0, 0, 0)
                earlier = noise[index]
                noise[index] = shift if earlier is None else torch.maximum(shift, earlier)
    return noise


def slack(noise: Tensor, allowed: Tolerance, pointwise: bool) -> Tensor:
    if not pointwise:
        # A few trials leave some elements of a large result quiet by chance.
        noise = noise.clamp(min=noise.median())
    is_short = torch.finfo(allowed.precision).bits < 32
    return noise * (2 if is_short else 4 + math.sqrt(allowed.length) / 4)
