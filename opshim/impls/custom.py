"""The `custom` route: functions that the user registered."""

from collections.abc import Callable
from typing import Any, TypeVar

from opshim._base.errors import InputError
from opshim._torch.ops import Op, lookup, qualified, require_op
from opshim.backends import live
from opshim.impls import variants

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

_functions: dict[str, Function] = {}


def register(op: str | Op) -> Callable[[F], F]:
    """Serve an op's gaps with the decorated function, ahead of the built-in routes.

    The function takes the op's own arguments. One written for the functional form also serves the
    in-place and `out=` forms. It runs below autograd, which keeps the op's usual derivative.
    """
    if not isinstance(op, (str, Op)):
        raise InputError('register takes an op name: write @opshim.register("aten::erfinv")')
    name = require_op(qualified(op)) if isinstance(op, str) else op.name()

    def add(function: F) -> F:
        _functions[name.removesuffix(".default")] = function
        live.notify()  # An open patch may have no stand-in for this op yet.
        return function

    return add


def names() -> list[str]:
    return list(_functions)


def find(op: Op) -> Function | None:
    if not _functions:
        return None
    if function := _written_for(op):
        return function
    functional = variants.functional_of(op)
    if functional is not None and (function := _written_for(functional)):
        return variants.adapt(op, function)
    return None


def _written_for(op: Op) -> Function | None:
    name = op.name()
    base = name.partition(".")[0]
    if name in _functions:
        return _functions[name]
    # `aten::add` has no overload of that very name, so it stands for the functional ones.
    if base in _functions and lookup(base) is None and variants.functional_of(op) is None:
        return _functions[base]
    return None
