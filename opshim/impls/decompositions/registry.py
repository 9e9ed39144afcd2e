"""Which decompositions an op has: opshim's own, and those of torch's that match the CPU."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from opshim._torch import decomp
from opshim._torch.arguments import memory_id, tensors_in, with_tensors_for_numbers
from opshim._torch.ops import Op
from opshim._torch.schema import describe
from opshim.impls import variants
from opshim.impls.decompositions import borrowed
from opshim.impls.decompositions.common import need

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
def find(op: Op) -> list[Function]:
    """The functions that compute `op` from other ops, in the order to try them.

    Each has the op's signature and may raise `Declined`. Whether its leaves stay on the device
    depends on the backend, and is for the router to find out.
    """
    found = written_for(op)
    functional = variants.functional_of(op)
    if functional is not None and functional != op:
        found = found + [variants.adapt(op, function) for function in written_for(functional)]
    return found


def above_autograd(op: Op) -> Function | None:
    """opshim's own decomposition of an op that has no derivative, if autograd can follow it."""
    return _DIFFERENTIABLE.get(op.name()) if op.name() in own() else None


def written_for(op: Op) -> list[Function]:
    """The decompositions of this very overload: opshim's own, then torch's."""
    functions = list(own().get(op.name(), ()))
    theirs = borrowed.find(op)
    if theirs is not None:
        functions.append(theirs)
    if describe(op).is_view or decomp.writes(op):
        return functions
    return [_like_a_kernel(op, function) for function in functions]


def _like_a_kernel(op: Op, function: Function) -> Function:
    """Gives results what callers expect of a kernel's: memory of their own, in a usual layout."""
    pointwise = torch.Tag.pointwise in op.tags

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        args = with_tensors_for_numbers(op, args)
        model = variants.rehearse(op, args, kwargs) if pointwise else None
        result = function(*args, **kwargs)
        need(not isinstance(model, Tensor) or model.dtype == result.dtype, "the CPU's type rules")
        seen = tensors_in((*args, *kwargs.values()))
        if isinstance(result, (list, tuple)):
            settled = [_settle(item, seen) for item in result]
            return settled if isinstance(result, list) else tuple(settled)
        return _settle(result, seen)

    return run


def _settle(result: Any, seen: list[Tensor]) -> Any:
    if not isinstance(result, Tensor):
        return result
    if not result.is_contiguous() and not _keeps_a_layout(result, seen):
        result = result.contiguous()
    elif any(memory_id(result) == memory_id(other) for other in seen):
        result = result.clone()
    seen.append(result)
    return result


def _keeps_a_layout(result: Tensor, inputs: list[Tensor]) -> bool:
    """Whether the result is laid out as an input is, which is what the CPU's kernels keep."""
    if 0 in result.stride():
        return False
    if any(x.shape == result.shape and x.stride() == result.stride() for x in inputs):
        return True
    return any(
        result.is_contiguous(memory_format=layout)
        and any(x.is_contiguous(memory_format=layout) and not x.is_contiguous() for x in inputs)
        for layout in (torch.channels_last, torch.channels_last_3d)
    )
