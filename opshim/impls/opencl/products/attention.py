"""Attention and its gradients. The weights exist only for a part of the batch at a time, and the
backward pass makes them again from each row's logsumexp, so none is kept between the two.

Tensors are of (samples, heads, positions, features), with any strides. The kernels here take
float32 or float64, and a mask of the scores' shape: `widened` sees to both.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from opshim.impls.opencl.products.contraction import Triangle, ceil_div
from opshim.impls.opencl.products.matrices import multiply
from opshim.impls.opencl.products.schedules import TRIANGLE_REACH, scratch_elements
from opshim.impls.opencl.runtime.api import empty, empty_like, limits, program, scalar, shrinking

_ROWS = struct.Struct("10i")


@dataclass(frozen=True)
class Attention:
    """Matrix products with a softmax between them. flash.py fuses these steps."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None  # added to the scores
    causal: bool
    scale: float
    kept: Tensor | None = None  # which weights dropout keeps: contiguous, of the scores' shape
    boost: float = 1.0  # what it multiplies them by

    def widened(self) -> Attention:
        dtype = torch.promote_types(self.query.dtype, torch.float32)
        query, key, value = (x.to(dtype) for x in (self.query, self.key, self.value))
        scores = (*query.shape[:3], key.shape[2])
        mask = None if self.mask is None else self.mask.to(dtype).expand(scores)
        return replace(self, query=query, key=key, value=value, mask=mask)

    def forward(self) -> tuple[Tensor, ...]:
        """The output, laid out as the query is, and each row's logsumexp."""
        out, logsumexp = empty_like(self.query), empty(self.query.shape[:3], self.query.dtype)
        for index, part in self._parts(self._forward_room()):
            part._attend(out[index], logsumexp[index])
        return out, logsumexp

    def backward(self, grad: Tensor, out: Tensor, logsumexp: Tensor) -> tuple[Tensor, ...]:
        """The gradients of the query, key and value."""
        of_query, of_key, of_value = map(empty_like, (self.query, self.key, self.value))
        expected, logsumexp = (grad * out).sum(3).contiguous(), logsumexp.contiguous()
        lower = self._only(Triangle.A_LOWER)
        for index, part in self._parts(self._room()):
            tensors = (grad, logsumexp, expected, of_key, of_value)
            slopes = part._attend_backward(*(x[index] for x in tensors))
            multiply(slopes, part.key, alpha=self.scale, out=of_query[index], triangle=lower)
            del slopes
        return of_query, of_key, of_value

    def _attend(self, out: Tensor, logsumexp: Tensor) -> None:
        weights = self._scores(self.query, self.key, self.scale)
        self._each_row("weigh", weights, self.mask, logsumexp)
        multiply(weights, self.value, out=out, triangle=self._only(Triangle.A_LOWER))

    def _attend_backward(
        self, grad: Tensor, logsumexp: Tensor, expected: Tensor, of_key: Tensor, of_value: Tensor
    ) -> Tensor:
        """Fills the gradients of the key and value, and returns that of the scores."""
        weights = self._scores(self.query, self.key, self.scale)
        slopes = self._scores(grad, self.value, 1)
        self._each_row("weigh_backward", weights, slopes, self.mask, logsumexp, expected)
        upper = self._only(Triangle.A_UPPER)
        multiply(weights.mT, grad, out=of_value, triangle=upper)
        multiply(slopes.mT, self.query, alpha=self.scale, out=of_key, triangle=upper)
        return slopes

    def _only(self, triangle: Triangle) -> Triangle:
        return triangle if self.causal else Triangle.NONE

    def _room(self) -> int:
        """How many heads' scores fit the scratch memory."""
        return max(scratch_elements(limits()) // (self.query.shape[2] * self._pitch), 1)

    def _forward_room(self) -> int:
        return self._room()

    def _parts(self, room: int) -> Iterator[tuple[tuple[slice, slice], Attention]]:
        """Whole samples, or heads of one sample: at most `room` heads in all."""
        samples, heads = self.query.shape[:2]
        for index in itertools.product(_pieces(samples, room // heads), _pieces(heads, room)):
            query, key, value = self.query[index], self.key[index], self.value[index]
            mask, kept = (None if x is None else x[index] for x in (self.mask, self.kept))
            yield index, replace(self, query=query, key=key, value=value, mask=mask, kept=kept)

    @property
    def _pitch(self) -> int:
        """Rows of scores are padded to whole vectors."""
        return ceil_div(self.key.shape[2], 4) * 4

    def _empty_scores(self) -> Tensor:
        padded = empty((*self.query.shape[:3], self._pitch), self.query.dtype)
        return padded[..., : self.key.shape[2]]

    def _scores(self, left: Tensor, right: Tensor, scale: float) -> Tensor:
        lower = self._only(Triangle.C_LOWER)
        return multiply(left, right.mT, alpha=scale, out=self._empty_scores(), triangle=lower)

    @shrinking
    def _each_row(self, kernel: str, scores: Tensor, *tensors: Tensor | None) -> None:
        samples, heads, queries, keys = scores.shape
        rows, items = samples * heads * queries, min(128, limits().group)
        lanes = 8 if keys <= 256 else 16 if keys <= 1024 else 64
        lanes = 1 if limits().is_cpu else min(lanes, items)
        strides = (0,) * 4 if self.mask is None else self.mask.stride()
        sizes = _ROWS.pack(rows, queries, keys, self._pitch, self.causal, heads, *strides)
        built = program(
            "products/attention.cl",
            T=scores.dtype,
            ITEMS=items,
            LANES=lanes,
            REACH=TRIANGLE_REACH,
        )
        arguments = scores, *tensors, self.kept, scalar(self.boost, scores.dtype), sizes
        built.launch(kernel, ceil_div(rows * lanes, items), items, *arguments)


def _pieces(count: int, most: int) -> list[slice]:
    size = ceil_div(count, ceil_div(count, max(most, 1)))
    return [slice(start, start + size) for start in range(0, count, size)]
