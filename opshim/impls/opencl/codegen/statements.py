"""The C with which the loop generators find, load and store their operands."""

from collections.abc import Sequence

from opshim.impls.opencl.codegen.operands import Slot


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
