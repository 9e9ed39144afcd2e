"""Brings operands into the one form that matrix units read: 16-bit, in lines of aligned chunks."""

import math
import struct
from typing import Any

import torch
from torch import Tensor

from opshim.impls.opencl.products.contraction import ceil_div
from opshim.impls.opencl.products.makers import CHUNK
from opshim.impls.opencl.runtime.api import Declined, block_of, empty, program
from opshim.impls.opencl.runtime.memory import MAX_RANK
from opshim.impls.shapes import merged_dims

_PLAN = struct.Struct(f"{6 + 4 * MAX_RANK}i")


def is_chunked(x: Tensor) -> bool:
    """Whether each line, along the last dimension, is dense and starts at a whole chunk."""
    strides = (s for n, s in zip(x.shape[:-1], x.stride(), strict=False) if n > 1)
    return x.stride(-1) == 1 and not any(n % CHUNK for n in (x.storage_offset(), *strides))


class Packer:
    """Makes each copy once. They wait for `flush`, so that two can share a launch."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._copies: dict[tuple[Any, ...], Tensor] = {}
        self._waiting: list[tuple[Tensor, Tensor]] = []

    def lines(self, x: Tensor) -> Tensor:
        """`x` in chunks. What follows the end of a line may be anything."""
        if x.dtype is self.dtype and is_chunked(x):
            return x
        return self._copy(x)[..., : x.shape[-1]]

    def padded(self, x: Tensor) -> Tensor:
        """`x` in chunks, with lines made longer by zeros until they are whole chunks too."""
        return self._copy(x) if x.shape[-1] % CHUNK else self.lines(x)

    def _copy(self, x: Tensor) -> Tensor:
        key = (block_of(x).serial, x.dtype, x.storage_offset(), x.shape, x.stride())
        if key not in self._copies:
            distinct = x[tuple(slice(None if stride else 1) for stride in x.stride()[:-1])]
            length = ceil_div(x.shape[-1], CHUNK) * CHUNK
            copy = empty((*distinct.shape[:-1], length), self.dtype)
            self._waiting.append((distinct, copy))
            self._copies[key] = copy.expand(*x.shape[:-1], length)
        return self._copies[key]

    def flush(self) -> None:
        while self._waiting:
            arguments: list[Any] = []
            chunks = 0
            for source, target in self._waiting[:2]:
                count, plan = _plan(source, target)
                arguments += (source, target, plan)
                chunks += count
            if len(self._waiting) == 1:
                arguments += (None, None, bytes(_PLAN.size))
            bfloat = self.dtype is torch.bfloat16
            built = program("products/units/packing.cl", T=self.dtype, BFLOAT=bfloat)
            built.each("pack", chunks, *arguments)
            del self._waiting[:2]


def _plan(source: Tensor, target: Tensor) -> tuple[int, bytes]:
    """How many work-items a copy needs, and packing.cl's Plan."""
    length, stride = source.shape[-1], source.stride(-1)
    sizes, into, outof = merged_dims(target[..., 0], source[..., 0])
    digits = [(*digit, 0) for digit in zip(sizes, outof, into, strict=True)]
    chunks = ceil_div(length, CHUNK)
    if stride <= 1 or chunks == 1:
        digits.append((chunks, CHUNK * stride, CHUNK, CHUNK))
    else:
        # Neighbours follow the source, but in pairs, which fill a 32-byte sector of the target.
        digits.append((ceil_div(chunks, 2), 2 * CHUNK * stride, 2 * CHUNK, 2 * CHUNK))
        digits.sort(key=lambda digit: -digit[1])
        digits.append((2, CHUNK * stride, CHUNK, CHUNK))
    count, unused = math.prod(digit[0] for digit in digits), [0] * (MAX_RANK - len(digits))
    columns = [n for column in zip(*digits, strict=True) for n in (*column, *unused)]
    flags = (source.dtype is torch.float32, is_chunked(source))
    try:
        return count, _PLAN.pack(count, len(digits), length, stride, *flags, *columns)
    except struct.error as error:
        raise Declined(f"an operand is too large to be packed ({error})") from None
