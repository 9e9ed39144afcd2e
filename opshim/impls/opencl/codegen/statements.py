"""The loop generator: the C that finds, loads and stores named operands around some statements.

A skeleton says only which work-item takes which points: each.cl, fold.cl or tensor_lists.cl.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from opshim.impls.opencl.runtime.dtypes import c_type


class Slot(NamedTuple):
    """What the generated source knows of an operand."""

    name: str
    role: str
    #: Along a vector: "strided", "packed", "constant", or "either" of the last two by its step.
    access: str = "strided"

    @property
    def loaded(self) -> bool:
        return self.role in ("read", "update")

    @property
    def stored(self) -> bool:
        return self.role in ("write", "update")


class Temporary(NamedTuple):
    """An expression that has a name, and no memory. Half precision keeps float32's digits."""

    expression: str
    dtype: torch.dtype


def converted(expression: str, dtype: torch.dtype) -> str:
    """Torch's conversion of a value to the arithmetic type of `dtype`."""
    if dtype is torch.bool:
        return f"(uchar)(({expression}) != 0)"
    # Through long, so that -1.0 wraps around to 255 in a uchar as it does on the CPU.
    return f"({c_type(dtype).compute}){'' if dtype.is_floating_point else '(long)'}({expression})"


def names_in(statements: str) -> set[str]:
    return set(re.findall(r"\w+", statements))


class Scope(NamedTuple):
    """The names that a loop's statements may use."""

    slots: tuple[Slot, ...]
    ints: tuple[str, ...]
    reals: tuple[str, ...]
    temporaries: tuple[tuple[str, Temporary], ...]
    checks: bool
    helpers: str

    def declarations(self, fields: Sequence[str]) -> str:
        """File scope. The struct `Layout` has the ints in `fields`, and then the scope's own."""
        members = ", ".join([*fields, *(f"int_{name}" for name in self.ints)])
        lines = ["typedef ACC_C C;", f"typedef struct {{ int {members}; }} Layout;"]
        for name, role, _ in self.slots:
            place = f"{name}_data, {name}_here + (i)"
            if role in ("source", "target"):
                lines.append(f"#define {name}_get(i) T_{name}_LOAD({place})")
            if role == "target":
                lines.append(f"#define {name}_set(i, v) T_{name}_STORE({place}, v)")
        return "\n".join([*lines, self.helpers])

    def parameters(self, restrict: bool = True) -> str:
        pointers = [
            f"{'IN' if role in ('read', 'source') else 'OUT'}{'_RESTRICT' * restrict}"
            f"(T_{name}, {name}_data)"
            for name, role, _ in self.slots
            if role != "ramp"
        ]
        return ", ".join([*pointers, *(f"C {n}" for n in self.reals), *["ERRORS"] * self.checks])

    def prologue(self) -> str:
        seeks = [f"SEEK({slot.name}_data);" for slot in self.slots if slot.role != "ramp"]
        return "\n".join(seeks + [f"const int {n} = layout.int_{n};" for n in self.ints])

    def with_temporaries(self, body: str) -> str:
        """`body`, after the temporaries that it needs. The others may not be known yet."""
        for name, (expression, dtype) in reversed(self.temporaries):
            if name in names_in(body):
                value = converted(expression, dtype)
                body = f"const {c_type(dtype).compute} {name} = {value};\n{body}"
        return body


def space_fields(slots: Sequence[Slot], prefix: str, rank: int) -> list[str]:
    """The names of the numbers in `Space.values`."""
    parts = ["magic", "shift", "size", *(f"by_{slot.name}" for slot in slots)]
    steps = [f"{prefix}_{slot.name}_step" for slot in slots]
    return steps + [f"{prefix}{d}_{part}" for d in range(rank) for part in parts]


def locate(
    slots: Sequence[Slot], prefix: str, rank: int, point: str, origin: str = "0", skip: bool = False
) -> str:
    """Declare each operand's offset `<name>_<prefix>` at a point; `origin` may mention `{name}`.

    With `skip`, the first dimension of size 1 leads straight to the last.
    """
    lines = [f"int {s.name}_{prefix} = {origin.format(name=s.name)};" for s in slots]
    lines.append(f"{{ uint rest = {point}, above; int along;")
    for d in range(rank):
        dim = f"layout.{prefix}{d}"
        if d < rank - 1:
            lines += [f"if ({dim}_size > 1) {{"] * skip
            lines.append(f"above = (mul_hi(rest, (uint){dim}_magic) + rest) >> {dim}_shift;")
            lines.append(f"along = rest - above * {dim}_size; rest = above;")
        else:
            lines.append("}" * d * skip + "along = rest;")
        lines += [f"{s.name}_{prefix} += along * {dim}_by_{s.name};" for s in slots]
    return "\n".join([*lines, "}"])


def _offset(name: str, prefix: str, part: object) -> str:
    return f"{name}_{prefix}" + (f" + {part} * layout.{prefix}_{name}_step" if part else "")


def arrays(slots: Sequence[Slot], length: int) -> str:
    return "\n".join(
        f"T_{s.name}_C {s.name}_held[{length}];" for s in slots if s.loaded or s.stored
    )


def loads(slots: Sequence[Slot], prefix: str, width: int, first: str = "0") -> str:
    """Read one vector of each operand into its array, from position `first` on."""
    lines = []
    for name, _, access in (slot for slot in slots if slot.loaded):
        parts = [0] * width if access == "constant" else range(width)
        values = [f"T_{name}_LOAD({name}_data, {_offset(name, prefix, k)})" for k in parts]
        if width > 1 and access in ("packed", "either"):
            vector = f"T_{name}_LOAD4({name}_data, {name}_{prefix})"
            if access == "either":
                vector = f"layout.{prefix}_{name}_step ? {vector} : (T_{name}_C4)({values[0]})"
            lines.append(f"const T_{name}_C4 {name}_4 = {vector};")
            values = [f"{name}_4.s{k}" for k in parts]
        lines += [f"{name}_held[{first} + {k}] = {value};" for k, value in enumerate(values)]
    return "\n".join(lines)


def stores(slots: Sequence[Slot], prefix: str, width: int, first: str = "0") -> str:
    lines = []
    for name, _, access in (slot for slot in slots if slot.stored):
        values = [f"{name}_held[{first} + {k}]" for k in range(width)]
        if width > 1 and access in ("packed", "either"):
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


def visit(slots: Sequence[Slot], width: int, body: str) -> str:
    """Load one vector of each operand from its offset `<name>_at`, run `body` on it, and store."""
    work = for_vector(slots, "at", width, body)
    return "\n".join(
        [arrays(slots, width), loads(slots, "at", width), work, stores(slots, "at", width)]
    )
