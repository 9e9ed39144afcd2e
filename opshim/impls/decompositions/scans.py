"""Running totals and extremes, in as many passes as the length has bits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opshim.impls.decompositions.common import (
    floating,
    need,
    need_all,
    pick,
    positions,
    real,
    reverse_order,
    widen,
)
from opshim.impls.decompositions.registry import decomposes
from opshim.impls.shapes import wrap_dim

State = list[Tensor]
#: A product of factors whose logarithms sum to less than this cannot leave the range of float32.
_SAFE_LOG = 80


def _scan(state: State, dim: int, combine: Callable[[State, State], State]) -> State:
    """Each pass combines every element with the one `reach` before it, and doubles the reach."""
    dim = wrap_dim(dim, state[0].dim())
    length = state[0].shape[dim] if state[0].dim() else 1
    reach = 1
    while reach < length:
        earlier = [x.narrow(dim, 0, length - reach) for x in state]
        later = [x.narrow(dim, reach, length - reach) for x in state]
        state = [
            torch.cat([x.narrow(dim, 0, reach), rest], dim)
            for x, rest in zip(state, combine(earlier, later), strict=True)
        ]
        reach *= 2
    return state


def _as_total(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    need(x.dtype != torch.bool and not x.is_complex(), "a real result")
    return x


@decomposes("cumsum")
@real
def cumsum(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    x = _as_total(x, dtype)
    return _scan([widen(x)], dim, lambda a, b: [a[0] + b[0]])[0].to(x.dtype)


@decomposes("cumprod")
@real
def cumprod(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    x = _as_total(x, dtype)
    wide = widen(x)
    if x.is_floating_point():
        # A product of neighbours can overflow or vanish where no product from the start does.
        logs = pick(wide == 0, 1, wide.abs()).log()
        shrinks = logs.clamp(min=0).sum(dim) == 0
        need_all(shrinks | (logs.abs().sum(dim) < _SAFE_LOG), "products of a moderate size")
    return _scan([wide], dim, lambda a, b: [a[0] * b[0]])[0].to(x.dtype)


@decomposes("_logcumsumexp")
@floating
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _scan([x], dim, lambda a, b: [torch.logaddexp(a[0], b[0])])[0]


def _running_extreme(turn: Any, x: Tensor, values: Tensor, indices: Tensor, dim: int) -> None:
    def combine(earlier: State, later: State) -> State:
        # As on the CPU, the last of equal values wins, and the last NaN.
        wins = (later[0] >= earlier[0]) | (later[0] != later[0])
        return [torch.where(wins, new, old) for old, new in zip(earlier, later, strict=True)]

    best, places = _scan([turn(x), positions(x, wrap_dim(dim, x.dim())).expand_as(x)], dim, combine)
    values.copy_(turn(best))
    indices.copy_(places)


decomposes("_cummax_helper")(real(partial(_running_extreme, lambda x: x)))
decomposes("_cummin_helper")(real(partial(_running_extreme, reverse_order)))
