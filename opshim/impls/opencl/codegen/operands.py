"""How the loop generators (`_each.py`, `_fold.py`) see their arguments.

A generator runs a few C statements at each point of an index space. Every keyword it is given
becomes a name in those statements:

    a tensor         its value at the point, broadcast
    write, update    a variable that is stored afterwards (`update` loads it first)
    source, target   `name_get(i)` and `name_set(i, value)`, `i` elements away from the point
    ramp             an int: a linear function of the coordinates
    int or bool      an int
    float            a value of the arithmetic type `C`

Sizes and strides travel in one struct, so the source depends on dtypes and roles but on no shape.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opshim.impls.opencl.runtime.api import Declined, aligned, index_errors, limits, scalar
from opshim.impls.opencl.runtime.memory import MAX_ELEMENTS

VECTOR = 4
# From this many points on, a program specialised to the layout repays its compilation.
LARGE_ON_A_GPU = 1 << 15
_LARGE_ON_A_CPU = 1 << 20


class Operand(NamedTuple):
    role: str
    tensor: Tensor | None
    strides: Sequence[int] | None = None  # None: broadcast the tensor's own


Argument = Tensor | Operand | int | float


def write(tensor: Tensor) -> Operand:
    return Operand("write", tensor)


def update(tensor: Tensor) -> Operand:
    return Operand("update", tensor)


def source(tensor: Tensor, strides: Sequence[int] = ()) -> Operand:
    """Random reads. `strides` move the origin with the point; missing leading ones are 0."""
    return Operand("source", tensor, strides)


def target(tensor: Tensor, strides: Sequence[int] = ()) -> Operand:
    """Random reads and writes. No two points may touch the same element."""
    return Operand("target", tensor, strides)


def ramp(strides: Sequence[int]) -> Operand:
    return Operand("ramp", None, strides)


def coordinate(dim: int, rank: int) -> Operand:
    return ramp([int(d == dim) for d in range(rank)])


def across(tensor: Tensor, dim: int) -> list[int]:
    """The strides that lead to the start of the point's line along `dim`."""
    return [0 if d == dim % tensor.dim() else s for d, s in enumerate(broadcast(tensor))]


def broadcast(tensor: Tensor) -> list[int]:
    return [stride * (n != 1) for n, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def is_large(points: int) -> bool:
    return points >= (_LARGE_ON_A_CPU if limits().is_cpu else LARGE_ON_A_GPU)


class Slot(NamedTuple):
    """What the generated source knows of an operand."""

    name: str
    role: str
    access: str = "strided"  # along a vector: "packed", "constant" or "strided"

    @property
    def loaded(self) -> bool:
        return self.role in ("read", "update")

    @property
    def stored(self) -> bool:
        return self.role in ("write", "update")


class Bound:
    """The arguments of one launch, sorted into operands, ints and reals."""

    def __init__(self, shape: Sequence[int], arguments: Mapping[str, Argument]) -> None:
        self.shape = shape
        self.operands: dict[str, Operand] = {}
        self.strides: dict[str, Sequence[int]] = {}
        self.ints: dict[str, int] = {}
        self.reals: dict[str, float] = {}
        for name, value in arguments.items():
            if isinstance(value, float):
                self.reals[name] = value
            elif isinstance(value, int):
                if not -(2**31) <= value < 2**31:
                    raise Declined(f"the OpenCL kernel expects {name} to fit 32 bits")
                self.ints[name] = value
            else:
                operand = Operand("read", value) if isinstance(value, Tensor) else value
                self.operands[name] = operand
                self.strides[name] = self._strides(operand)

    def _strides(self, operand: Operand) -> list[int]:
        strides = operand.strides
        if strides is None:
            assert operand.tensor is not None
            sizes = operand.tensor.shape
            # The last line of defence against reading past a buffer.
            if len(sizes) > len(self.shape) or any(
                size not in (1, full)
                for size, full in zip(sizes[::-1], self.shape[::-1], strict=False)
            ):
                raise Declined(f"shape {tuple(sizes)} does not broadcast to {tuple(self.shape)}")
            strides = broadcast(operand.tensor)
        return [0] * (len(self.shape) - len(strides)) + list(strides)

    def slots(self, space: "Space") -> tuple[Slot, ...]:
        return tuple(
            Slot(name, operand.role, self._access(name, space))
            for name, operand in self.operands.items()
        )

    def _access(self, name: str, space: "Space") -> str:
        tensor = self.operands[name].tensor
        if space.width == 1 or tensor is None or name not in space.steps:
            return "strided"
        step = space.steps[name]
        uneven = [s for n, s in zip(self.shape, self.strides[name], strict=True) if n > 1 and s % 4]
        # Dimensions that were merged into the vector's own may have any stride; no other may.
        if step == 1 and aligned(tensor) and len(uneven) <= space.uneven_inner(name):
            return "packed"
        return "constant" if step == 0 else "strided"

    def defines(self) -> dict[str, torch.dtype]:
        return {f"T_{n}": o.tensor.dtype for n, o in self.operands.items() if o.tensor is not None}

    def launch_arguments(self, compute: torch.dtype, checks: str | None) -> list[Any]:
        """In the order of `parameters`."""
        tensors = [o.tensor for o in self.operands.values() if o.tensor is not None]
        reals = [scalar(value, compute) for value in self.reals.values()]
        return tensors + reals + ([index_errors(checks)] if checks else [])


class Space:
    """Some dimensions of an index space, merged where every operand allows, innermost first."""

    def __init__(
        self, bound: Bound, dims: Sequence[int], names: Sequence[str], leader: str
    ) -> None:
        self.names = names
        self.points = math.prod(bound.shape[d] for d in dims)
        if self.points >= MAX_ELEMENTS:
            raise Declined(f"{self.points} elements are too many for 32-bit indices")
        self.width = 1
        self.sizes: list[int] = []
        self.strides: list[list[int]] = []
        self._inner: list[list[int]] = []
        # Walk the leading operand in memory order, so that neighbouring work-items coalesce.
        lead = bound.strides[leader]
        for d in sorted(dims, key=lambda d: (lead[d] or MAX_ELEMENTS, -d)):
            if bound.shape[d] == 1 or not self.points:
                continue
            strides = [bound.strides[name][d] for name in names]
            if self.sizes and strides == [s * self.sizes[-1] for s in self.strides[-1]]:
                self.sizes[-1] *= bound.shape[d]
            else:
                self.sizes.append(bound.shape[d])
                self.strides.append(strides)
            if len(self.sizes) == 1:
                self._inner.append(strides)
        self.lead_step = (self.strides and self.strides[0][names.index(leader)]) or MAX_ELEMENTS
        self.pad(1)
        self.steps = dict(zip(names, self.strides[0], strict=True))

    def uneven_inner(self, name: str) -> int:
        return sum(strides[self.names.index(name)] % VECTOR != 0 for strides in self._inner)

    def pad(self, multiple: int) -> None:
        """Add dimensions of size 1, so that small problems of any rank share a program."""
        while not self.sizes or len(self.sizes) % multiple:
            self.sizes.append(1)
            self.strides.append([0] * len(self.names))

    def vectorize(self) -> None:
        if self.sizes[0] % VECTOR == 0:
            self.width = VECTOR
            self.points //= VECTOR
            self.sizes[0] //= VECTOR
            self.strides[0] = [stride * VECTOR for stride in self.strides[0]]

    def fields(self, prefix: str) -> dict[str, int]:
        fields = {f"{prefix}_{name}_step": step for name, step in self.steps.items()}
        for d, (size, strides) in enumerate(zip(self.sizes, self.strides, strict=True)):
            # Division by an invariant integer, after Granlund and Montgomery.
            shift = (size - 1).bit_length()
            fields[f"{prefix}{d}_magic"] = (((1 << shift) - size) << 32) // size + 1
            fields[f"{prefix}{d}_shift"] = shift
            fields[f"{prefix}{d}_size"] = size
            for name, stride in zip(self.names, strides, strict=True):
                fields[f"{prefix}{d}_by_{name}"] = stride
        return fields


def pack(fields: Mapping[str, int]) -> bytes:
    return struct.pack(f"{len(fields)}I", *(value & 0xFFFFFFFF for value in fields.values()))
