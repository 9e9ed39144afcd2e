"""What an op's schema says about its arguments, read once for each op."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from opshim._torch.ops import Op


@dataclass(frozen=True)
class Argument:
    name: str
    type: str
    keyword_only: bool
    has_default: bool
    default: Any
    written: bool
    is_out: bool


@dataclass(frozen=True)
class Schema:
    arguments: tuple[Argument, ...]
    names: tuple[str, ...]
    #: Arguments that the op may write to, those that the schema forgets to mark included.
    written: tuple[str, ...]
    #: Whether the schema itself marks one as written.
    is_mutable: bool
    #: The `out=` arguments.
    outs: tuple[str, ...]
    #: The written arguments whose old contents the op never reads: `outs`, or what `fill_` fills.
    unread: tuple[str, ...]
    #: For each result, the written argument that it is, or None for a new value.
    returns: tuple[str | None, ...]
    #: The result shares memory with an argument.
    is_view: bool
    #: The op changes a tensor's size, strides or storage instead of its values.
    is_inplace_view: bool
    is_random: bool

    def given(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that a call passes, by name."""
        return dict(zip(self.names, args, strict=False), **kwargs)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Every argument by name, with the defaults that the dispatcher leaves out filled in."""
        defaults = {a.name: a.default for a in self.arguments if a.has_default}
        return defaults | self.given(args, kwargs)

    def get(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        index = self.names.index(name)
        if index < len(args):
            return args[index]
        return kwargs.get(name, self.arguments[index].default)


# These update running statistics or noise although their schemas mark no write.
_UNMARKED_WRITES = frozenset({"running_mean", "running_var", "noise"})
_OVERWRITERS = frozenset(
    f"aten::{name}_"
    for name in (
        *("bernoulli", "cauchy", "copy", "exponential", "fill", "geometric"),
        *("log_normal", "normal", "random", "uniform", "zero"),
    )
)


@cache
def describe(op: Op) -> Schema:
    schema = op._schema
    hidden = _UNMARKED_WRITES if op.namespace == "aten" and "backward" not in schema.name else ()
    if "functional" in schema.name or "no_training" in schema.name or "no_update" in schema.name:
        hidden = ()
    # The kernel behind `copy_` does not mark its target either.
    target = ("dst",) if schema.name == "aten::_copy_from" else ()
    arguments = []
    owners: dict[frozenset[str], str] = {}
    for argument in schema.arguments:
        alias = argument.alias_info
        marked = alias is not None and alias.is_write
        if alias is not None and marked:
            owners[frozenset(alias.before_set)] = argument.name
        arguments.append(
            Argument(
                argument.name,
                str(argument.type),
                argument.kwarg_only,
                argument.has_default_value(),
                argument.default_value,
                written=marked or argument.name in (*hidden, *target),
                # Only aten promises that a written keyword argument is a pure output.
                is_out=marked and argument.kwarg_only and op.namespace == "aten",
            )
        )
    aliases = [result.alias_info for result in schema.returns]
    outs = tuple(a.name for a in arguments if a.is_out)
    return Schema(
        arguments=tuple(arguments),
        names=tuple(a.name for a in arguments),
        written=tuple(a.name for a in arguments if a.written),
        is_mutable=schema.is_mutable,
        outs=outs,
        unread=(arguments[0].name,) if schema.name in _OVERWRITERS else outs or target,
        returns=tuple(
            owners.get(frozenset(a.before_set)) if a is not None and a.is_write else None
            for a in aliases
        ),
        is_view=any(a is not None and not a.is_write for a in aliases),
        is_inplace_view=torch.Tag.inplace_view in op.tags,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
    )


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


def call_with(op: Op, given: dict[str, Any], function: Callable[..., Any] | None = None) -> Any:
    """Call `op`, or a function with its signature, with the arguments that `bind` gave."""
    arguments = describe(op).arguments
    return (function or op)(
        *(given[a.name] for a in arguments if not a.keyword_only),
        **{a.name: given[a.name] for a in arguments if a.keyword_only},
    )
