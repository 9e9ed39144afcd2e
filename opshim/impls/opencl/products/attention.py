"""Attention and its gradients. The weights exist only for a part of the batch at a time, and the
backward pass makes them again from each row's logsumexp, so none is kept between the two.

Tensors are float32 or float64, of (samples, heads, positions, features), with any strides.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from opshim.impls.opencl.api import empty, empty_like, limits, source_program
from opshim.impls.opencl.products.contraction import Triangle, ceil_div, read_source
from opshim.impls.opencl.products.matrices import multiply
from opshim.impls.opencl.products.schedules import TRIANGLE_REACH, scratch_elements

_ROWS = struct.Struct("10i")


class Attention(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None  # added to the scores, and of their shape
    causal: bool
    scale: float

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output, laid out as the query is, and each row's logsumexp."""
        out, logsumexp = empty_like(self.query), empty(self.query.shape[:3], self.query.dtype)
        for index, part in self._parts():
            weights = part._scores(part.query, part.key, self.scale)
            part._each_row("weigh", weights, part.mask, logsumexp[index])
            multiply(weights, part.value, out=out[index], triangle=self._only(Triangle.A_LOWER))
            del weights
        return out, logsumexp

    def backward(self, grad: Tensor, out: Tensor, logsumexp: Tensor) -> tuple[Tensor, ...]:
        """The gradients of the query, key and value."""
        of_query, of_key, of_value = map(empty_like, (self.query, self.key, self.value))
        expected, logsumexp = (grad * out).sum(3).contiguous(), logsumexp.contiguous()
        lower, upper = self._only(Triangle.A_LOWER), self._only(Triangle.A_UPPER)
        for index, part in self._parts():
            weights = part._scores(part.query, part.key, self.scale)
            slopes = part._scores(grad[index], part.value, 1)
            rows = (logsumexp[index], expected[index])
            part._each_row("weigh_backward", weights, slopes, part.mask, *rows)
            multiply(weights.mT, grad[index], out=of_value[index], triangle=upper)
            multiply(slopes, part.key, alpha=self.scale, out=of_query[index], triangle=lower)
            multiply(slopes.mT, part.query, alpha=self.scale, out=of_key[index], triangle=upper)
            del weights, slopes
        return of_query, of_key, of_value

    def _only(self, triangle: Triangle) -> Triangle:
        return triangle if self.causal else Triangle.NONE

    def _parts(self) -> Iterator[tuple[tuple[slice, slice], Attention]]:
        """Whole samples, or heads of one sample, whose scores fit the scratch memory."""
        samples, heads, queries, _ = self.query.shape
        room = max(scratch_elements(limits()) // (queries * self.key.shape[2]), 1)
        for index in itertools.product(_pieces(samples, room // heads), _pieces(heads, room)):
            tensors = (None if x is None else x[index] for x in self[:4])
            yield index, self._make((*tensors, self.causal, self.scale))

    def _scores(self, left: Tensor, right: Tensor, scale: float) -> Tensor:
        """left @ right.mT, in rows that are padded to whole vectors."""
        keys = right.shape[2]
        scores = empty((*left.shape[:3], ceil_div(keys, 4) * 4), left.dtype)[..., :keys]
        triangle = self._only(Triangle.C_LOWER)
        return multiply(left, right.mT, alpha=scale, out=scores, triangle=triangle)

    def _each_row(self, kernel: str, scores: Tensor, *tensors: Tensor | None) -> None:
        samples, heads, queries, keys = scores.shape
        rows, items = samples * heads * queries, min(128, limits().group)
        lanes = (
            1 if limits().is_cpu else min(items, 8 if keys <= 256 else 16 if keys <= 1024 else 64)
        )
        strides = (0,) * 4 if self.mask is None else self.mask.stride()
        sizes = _ROWS.pack(rows, queries, keys, ceil_div(keys, 4) * 4, self.causal, heads, *strides)
        program = source_program(
            read_source("attention.cl"),
            T=scores.dtype,
            ITEMS=items,
            LANES=lanes,
            REACH=TRIANGLE_REACH,
        )
        program.launch(kernel, ceil_div(rows * lanes, items), items, scores, *tensors, sizes)


def _pieces(count: int, most: int) -> list[slice]:
    size = ceil_div(count, ceil_div(count, max(most, 1)))
    return [slice(start, start + size) for start in range(0, count, size)]
