"""Which decompositions an op has: opshim's own, and those of torch's that match the CPU.

These are plain functions of tensors, which a compiler can trace. Those that ask a question of the
data (`need_all`) cannot be traced, and say so by raising on fake tensors.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

from opshim._torch.ops import Op, lookup
from opshim.impls.decompositions import borrowed

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

_OWN: dict[str, list[Function]] = {}
_DIFFERENTIABLE: dict[str, Function] = {}


def decomposes(*names: str, differentiable: bool = False) -> Callable[[F], F]:
    """Registers a function with the signature of the named aten ops, such as "lerp.Scalar".

    Name the functional form: the in-place and `out=` forms are derived from it. Several functions
    may name one op, and are tried in the order of their definition. A `differentiable` one never
    declines, and replaces torch's composite above autograd too.
    """

    def register(function: F) -> F:
        for name in names:
            _OWN.setdefault(f"aten::{name}", []).append(function)
            if differentiable:
                _DIFFERENTIABLE[f"aten::{name}"] = function
        return function

    return register


@functools.cache
def own() -> dict[str, list[Function]]:
    """opshim's own decompositions, by op name."""
    package = importlib.import_module(__name__.rpartition(".")[0])
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return _OWN


@functools.cache
def table() -> dict[Op, list[Function]]:
    """Every op that has a decomposition of its very overload, for a caller to select from."""
    ops = (*filter(None, map(lookup, own())), *borrowed.listed())
    return {op: written_for(op) for op in ops}


def above_autograd(op: Op) -> Function | None:
    """opshim's own decomposition of an op that has no derivative, if autograd can follow it."""
    return _DIFFERENTIABLE.get(op.name()) if op.name() in own() else None


def written_for(op: Op) -> list[Function]:
    """The decompositions of this very overload: opshim's own, then torch's."""
    theirs = borrowed.find(op)
    return [*own().get(op.name(), ()), *([theirs] if theirs else ())]
