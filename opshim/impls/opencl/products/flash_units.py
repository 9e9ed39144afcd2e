"""Attention of 16-bit floats on matrix units (units/flash.cl)."""

import enum
import logging
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opshim.impls.opencl.products.attention import Attention
from opshim.impls.opencl.products.contraction import ceil_div
from opshim.impls.opencl.products.makers import CHUNK, Units
from opshim.impls.opencl.products.matrices import strides_of
from opshim.impls.opencl.products.units import trials
from opshim.impls.opencl.products.units.packing import Packer, is_chunked
from opshim.impls.opencl.runtime.api import Declined, empty, empty_like, program, to_device

_log = logging.getLogger(__name__)
_SHAPE = struct.Struct("31i")
_FEWEST_QUERIES = 8
# Samples, heads, queries and keys: several blocks each way, and none of them whole.
_SAMPLE = (2, 8, 203, 213)
# The weights are rounded to 16 bits, where the portable kernels keep them in float32.
_SLACK = 8.0


class Pass(enum.IntEnum):
    FORWARD = 0
    OF_QUERIES = 1
    OF_KEYS = 2


@dataclass(frozen=True)
class Fused:
    """An `Attention` of 16-bit tensors, with the programs for its number of features."""

    call: Attention
    units: Units
    features: int

    def forward(self) -> tuple[Tensor, ...]:
        query = self.call.query
        out, logsumexp = empty_like(query), empty(query.shape[:3], torch.float32)
        self._launch(Pass.FORWARD, self._packed(), (None, None, out, None), logsumexp, None)
        return out, logsumexp

    def backward(self, grad: Tensor, out: Tensor, logsumexp: Tensor) -> tuple[Tensor, ...]:
        call = self.call
        of_query, of_key, of_value = map(empty_like, (call.query, call.key, call.value))
        logsumexp = logsumexp.float().contiguous()
        rows = logsumexp, empty(logsumexp.shape, torch.float32)
        inputs = self._packed(out.to(of_query.dtype), grad.to(of_query.dtype))
        self._launch(Pass.OF_QUERIES, inputs, (of_query, None), *rows)
        self._launch(Pass.OF_KEYS, inputs, (of_key, of_value), *rows)
        return of_query, of_key, of_value

    def _packed(self, *more: Tensor) -> list[Tensor]:
        call, packer = self.call, Packer(self.call.query.dtype)
        tensors = [packer.lines(x) for x in (call.query, call.key, call.value, *more)]
        packer.flush()
        return tensors

    def defines(self, step: Pass) -> dict[str, Any]:
        units, dtype = self.units, self.call.query.dtype
        sizes = {"FEATURES": self.features, "WALKED": units.walks[self.features]}
        which = {"T": dtype, "PASS": int(step), "TEAMS": units.attention_teams}
        return units.defines(dtype) | sizes | which

    def _launch(
        self,
        step: Pass,
        inputs: list[Tensor],
        others: tuple[Tensor | None, ...],
        *rows: Tensor | None,
    ) -> None:
        call, teams = self.call, self.units.attention_teams
        samples, heads, queries, features = call.query.shape
        keys, matrices = call.key.shape[2], (*inputs, *others)
        if not all(x is None or is_chunked(x) for x in others):
            raise Declined("attention on matrix units writes aligned rows")
        mask = None if call.mask is None else call.mask.expand(samples, heads, queries, keys)
        strides = [(0,) * 4 if x is None else strides_of(x) for x in (mask, *matrices)]
        wide = mask is not None and mask.dtype is torch.float32
        sizes = (heads, queries, keys, features, call.causal, wide, strides[0][3])
        shape = _SHAPE.pack(*sizes, *(stride for each in strides for stride in each[:3]))
        shares = ceil_div(keys if step is Pass.OF_KEYS else queries, 16 * teams)
        program(*self.units.sources("flash.cl"), **self.defines(step)).launch(
            "attend",
            samples * heads * shares,
            teams * self.units.lanes,
            *(*matrices, mask, call.kept, *rows, float(call.scale), float(call.boost), shape),
            effort=4 * 16 * teams * max(queries, keys) * self.features,
        )


def forward(call: Attention) -> tuple[Tensor, ...] | None:
    """The output and the logsumexp, or None if the portable kernels must make them."""
    return _attempt(call, False, Fused.forward)


def backward(call: Attention, *tensors: Tensor) -> tuple[Tensor, ...] | None:
    """Likewise the gradients, from that of the output, the output and the logsumexp."""
    return _attempt(call, True, lambda fused: fused.backward(*tensors))


def _attempt(
    call: Attention, backward: bool, run: Callable[[Fused], tuple[Tensor, ...]]
) -> tuple[Tensor, ...] | None:
    fused = _admitted(call, backward)
    try:
        return None if fused is None else run(fused)
    except Declined as declined:
        _log.debug("passing over the matrix units: %s", declined)
        return None


def _admitted(call: Attention, backward: bool) -> Fused | None:
    """The call on matrix units, if they suit it and its programs have passed their trial."""
    query, keys = call.query, call.key.shape[2]
    queries, features = query.shape[2:]
    units = trials.offered(query.dtype, math.prod(query.shape) * keys)
    if (
        units is None
        or features % CHUNK
        or queries < _FEWEST_QUERIES
        or features > max(units.walks, default=0)
        or (call.mask is not None and call.mask.dtype not in (query.dtype, torch.float32))
    ):
        return None
    fused = Fused(call, units, min(size for size in units.walks if size >= features))
    defines = fused.defines(Pass.OF_KEYS if backward else Pass.FORWARD)
    gain = trials.gain(units.sources("flash.cl"), defines, lambda: _trial(fused, backward))
    return fused if gain > 1 else None


def _trial(like: Fused, backward: bool) -> trials.Trial:
    """Causal, with a mask and dropout, which together take every branch."""
    samples, heads, queries, keys = _SAMPLE
    dtype, features = like.call.query.dtype, like.features - CHUNK
    drawn = [trials.noise(samples, heads, n, features) for n in (queries, keys, keys, queries)]
    drawn.append(trials.noise(samples, 1, queries, keys))
    kept = to_device(trials.noise(*_SAMPLE) > -1)

    def call_in(dtype: torch.dtype) -> tuple[Attention, Tensor]:
        query, key, value, grad, mask = (to_device(x.to(dtype)) for x in drawn)
        return Attention(query, key, value, mask, True, features**-0.5, kept, 1.25), grad

    (narrow, grad), (wide, wide_grad) = call_in(dtype), call_in(torch.float32)
    portable = wide.widened()
    ways = [replace(like, call=replace(narrow, mask=mask)) for mask in (narrow.mask, wide.mask)]
    if not backward:
        return trials.Trial(portable.forward, [way.forward for way in ways], _SLACK)
    out, logsumexp = ways[0].forward()
    wide_out = out.float()

    def gradients(way: Any, grad: Tensor, out: Tensor) -> Callable[[], tuple[Tensor, ...]]:
        return lambda: way.backward(grad, out, logsumexp)

    ours = [gradients(way, grad, out) for way in ways]
    return trials.Trial(gradients(portable, wide_grad, wide_out), ours, _SLACK)
