"""How the loop generators (`_each.py`, `_fold.py`) see their arguments, and the C for that.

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

import functools
import math
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opshim.impls.opencl.api import Declined, aligned, index_errors, limits, scalar
from opshim.impls.opencl.memory import MAX_ELEMENTS
from opshim.impls.opencl.ops._checks import expect, resized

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
    return resized(broadcast(tensor), dim, 0)


def broadcast(tensor: Tensor) -> list[int]:
    return [stride * (n != 1) for n, stride in zip(tensor.shape, tensor.stride(), strict=True)]


@functools.cache
def text_of(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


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
                expect(-(2**31) <= value < 2**31, f"{name} to fit 32 bits")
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


def declarations(slots: Sequence[Slot], fields: Sequence[str]) -> str:
    lines = ["typedef ACC_C C;", f"typedef struct {{ int {', '.join(fields)}; }} Layout;"]
    for name, role, _ in slots:
        if role in ("source", "target"):
            lines.append(f"#define {name}_get(i) T_{name}_LOAD({name}_data, {name}_here + (i))")
        if role == "target":
            lines.append(
                f"#define {name}_set(i, v) T_{name}_STORE({name}_data, {name}_here + (i), v)"
            )
    return "\n".join(lines)


def parameters(slots: Sequence[Slot], reals: Sequence[str], checks: bool) -> str:
    pointers = [
        f"{'IN' if role in ('read', 'source') else 'OUT'}_RESTRICT(T_{name}, {name}_data)"
        for name, role, _ in slots
        if role != "ramp"
    ]
    return ", ".join([*pointers, *(f"C {name}" for name in reals), *["ERRORS"] * checks])


def locate(slots: Sequence[Slot], prefix: str, rank: int, point: str, origin: str = "0") -> str:
    """Declare each operand's offset `<name>_<prefix>` at a point; `origin` may mention `{name}`."""
    lines = [f"int {s.name}_{prefix} = {origin.format(name=s.name)};" for s in slots]
    lines.append(f"{{ uint rest = {point}, above; int along;")
    for d in range(rank):
        dim = f"layout.{prefix}{d}"
        if d < rank - 1:
            lines.append(f"above = (mul_hi(rest, (uint){dim}_magic) + rest) >> {dim}_shift;")
            lines.append(f"along = rest - above * {dim}_size; rest = above;")
        else:
            lines.append("along = rest;")
        lines += [f"{s.name}_{prefix} += along * {dim}_by_{s.name};" for s in slots]
    return "\n".join([*lines, "}"])


def _offset(name: str, prefix: str, part: object) -> str:
    return f"{name}_{prefix} + {part} * layout.{prefix}_{name}_step"


def arrays(slots: Sequence[Slot], length: int) -> str:
    return "\n".join(
        f"T_{s.name}_C {s.name}_held[{length}];" for s in slots if s.loaded or s.stored
    )


def loads(slots: Sequence[Slot], prefix: str, width: int, first: str = "0") -> str:
    """Read one vector of each operand into its array, from position `first` on."""
    lines = []
    for name, _, access in (slot for slot in slots if slot.loaded):
        if access == "packed":
            lines.append(
                f"const T_{name}_C4 {name}_4 = T_{name}_LOAD4({name}_data, {name}_{prefix});"
            )
        for k in range(width):
            offset = _offset(name, prefix, 0 if access == "constant" else k)
            value = (
                f"{name}_4.s{k}" if access == "packed" else f"T_{name}_LOAD({name}_data, {offset})"
            )
            lines.append(f"{name}_held[{first} + {k}] = {value};")
    return "\n".join(lines)


def stores(slots: Sequence[Slot], prefix: str, width: int, first: str = "0") -> str:
    lines = []
    for name, _, access in (slot for slot in slots if slot.stored):
        values = [f"{name}_held[{first} + {k}]" for k in range(width)]
        if access == "packed":
            vector = f"((T_{name}_C4)({', '.join(values)}))"
            lines.append(f"T_{name}_STORE4({name}_data, {name}_{prefix}, {vector});")
        else:
            for k, value in enumerate(values):
                lines.append(f"T_{name}_STORE({name}_data, {_offset(name, prefix, k)}, {value});")
    return "\n".join(lines)


def variables(slots: Sequence[Slot], prefix: str, part: str = "0", first: str = "0") -> str:
    """Give the operands the names that the caller's statements use."""
    lines = []
    for slot in slots:
        name = slot.name
        if slot.loaded or slot.stored:
            value = f"{name}_held[{first} + {part}]" if slot.loaded else "0"
            lines.append(f"T_{name}_C {name} = {value};")
        else:
            variable = name if slot.role == "ramp" else f"{name}_here"
            lines.append(f"const int {variable} = {_offset(name, prefix, part)};")
    return "\n".join(lines)


def results(slots: Sequence[Slot], part: str = "0", first: str = "0") -> str:
    return "\n".join(f"{s.name}_held[{first} + {part}] = {s.name};" for s in slots if s.stored)


def for_vector(slots: Sequence[Slot], prefix: str, width: int, body: str, first: str = "0") -> str:
    """Run `body` on each element of a loaded vector. `break` leaves it early."""
    return (
        f"#pragma unroll\nfor (int part = 0; part < {width}; part++) {{\n"
        f"{variables(slots, prefix, 'part', first)}\n"
        f"do {{\n{body}\n}} while (0);\n{results(slots, 'part', first)}\n}}"
    )


def integers(names: Sequence[str]) -> str:
    return "\n".join(f"const int {name} = layout.int_{name};" for name in names)
