"""Which of an op's arguments choose a kernel's code path."""

from functools import cache

from opshim._torch.ops import Op

_SWITCH_KINDS = frozenset({"BoolType", "IntType", "StringType", "ScalarTypeType"})


@cache
def switch_names(op: Op) -> frozenset[str]:
    """Flags, dims, modes and dtypes. Sizes and Scalars, which are the caller's data, are not."""
    names = set()
    for argument in op._schema.arguments:
        # `type` calls a size and a dtype plain integers.
        kind = argument.real_type  # type: ignore[attr-defined]
        if kind.kind() == "OptionalType":
            kind = kind.getElementType()
        if kind.kind() in _SWITCH_KINDS:
            names.add(argument.name)
    return frozenset(names)
