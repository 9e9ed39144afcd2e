"""Loops as data: what each one reads and writes, with blocks named by number."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from opshim.impls.opencl.codegen.folds import Pass
from opshim.impls.opencl.codegen.statements import names_in
from opshim.impls.opencl.runtime.recording import Launch

_LOADS, _STORES = ("read", "update", "source", "target"), ("write", "update", "target")
NO_BLOCK = -1


class Access(NamedTuple):
    """An operand of a loop. Its strides are zero along every dimension of size one."""

    role: str
    block: int
    dtype: torch.dtype
    offset: int
    strides: tuple[int, ...]

    @property
    def loads(self) -> bool:
        return self.role in _LOADS

    @property
    def stores(self) -> bool:
        return self.role in _STORES

    @property
    def place(self) -> tuple[Any, ...]:
        """Equal for two accesses that touch the same element at every point."""
        is_random = self.role in ("source", "target")
        return self.block, self.dtype.itemsize, self.offset, self.strides, is_random and id(self)


Arguments = Mapping[str, Any]
Move = Callable[[Access], Access]


def accesses_in(arguments: Arguments) -> list[Access]:
    return [value for value in arguments.values() if type(value) is Access]


def _moved(arguments: Arguments, move: Move) -> Arguments:
    return {name: move(v) if type(v) is Access else v for name, v in arguments.items()}


@dataclass(frozen=True)
class Statement:
    """The body of one pointwise loop."""

    body: str
    arguments: Arguments
    compute: torch.dtype
    #: Empty unless the body needs them. They are written for one arithmetic type.
    helpers: str
    checks: str | None
    #: The results that go to memory. The others only feed later statements.
    stored: frozenset[str]
    #: Whether its one result is its one input, unchanged.
    copies: bool = False

    def moved(self, move: Move) -> Statement:
        return replace(self, arguments=_moved(self.arguments, move))


@dataclass(frozen=True)
class Fold:
    """A call of `folds.fold`."""

    dims: tuple[int, ...]
    passes: tuple[Pass, ...]
    inner: Arguments
    outer: Arguments
    finish: str
    apply: str
    compute: torch.dtype
    checks: str | None
    helpers: str
    #: The `inner` results that only feed later statements.
    unstored: frozenset[str] = frozenset()


@dataclass(eq=False)
class Step:
    """Some launches that stay together: one loop, or any other kernel."""

    #: The graph's op that it came from, by number.
    op: int
    #: As they were recorded. None once the step has been changed.
    launches: list[Launch] | None
    shape: tuple[int, ...] = ()
    #: All of a pointwise loop. In a fold, these run at each point before it is read.
    before: tuple[Statement, ...] = ()
    fold: Fold | None = None
    #: In a fold, these run after its `apply` at each point, and after its `finish` for each row.
    after_apply: tuple[Statement, ...] = ()
    after_finish: tuple[Statement, ...] = ()
    #: The blocks that a kernel which is no loop may read, and those that it may write.
    touched: tuple[frozenset[int], frozenset[int]] = field(default=(frozenset(), frozenset()))

    @property
    def is_pointwise(self) -> bool:
        return bool(self.before) and self.fold is None

    @property
    def points(self) -> int:
        return math.prod(self.shape)

    @property
    def statements(self) -> tuple[Statement, ...]:
        return self.before + self.after_apply + self.after_finish

    @property
    def parts(self) -> list[Statement | Fold]:
        return [*self.statements, self.fold] if self.fold else [*self.statements]

    def accesses(self) -> list[Access]:
        groups = [each.arguments for each in self.statements]
        groups += [self.fold.inner, self.fold.outer] if self.fold else []
        return [access for arguments in groups for access in accesses_in(arguments)]

    def _scopes(self) -> Iterator[list[tuple[Arguments, frozenset[str]]]]:
        """Each run of code that passes values on: arguments, and the results that are stored."""

        def of(statements: tuple[Statement, ...]) -> list[Any]:
            return [(each.arguments, each.stored) for each in statements]

        if (fold := self.fold) is None:
            yield of(self.before)
        else:
            own = fold.inner, frozenset(fold.inner) - fold.unstored
            yield [*of(self.before), own, *of(self.after_apply)]
            yield [(fold.outer, frozenset(fold.outer)), *of(self.after_finish)]

    @functools.cached_property
    def traffic(self) -> tuple[list[Access], list[Access]]:
        """What is loaded from memory, and what is stored there."""
        loaded: dict[Any, Access] = {}
        stored: dict[Any, Access] = {}
        for scope in self._scopes():
            known: set[Any] = set()
            for arguments, kept in scope:
                named = [(n, a) for n, a in arguments.items() if type(a) is Access]
                loaded |= {a.place: a for _, a in named if a.loads and a.place not in known}
                known |= {a.place for _, a in named if a.stores}
                stored |= {a.place: a for name, a in named if a.stores and name in kept}
        return [*loaded.values()], [*stored.values()]

    @functools.cached_property
    def reads(self) -> frozenset[int]:
        return self.touched[0] | {access.block for access in self.traffic[0]}

    @functools.cached_property
    def writes(self) -> frozenset[int]:
        return self.touched[1] | {access.block for access in self.traffic[1]}

    def changed(self, **fields: Any) -> Step:
        return replace(self, launches=None, **fields)

    def moved(
        self, shape: tuple[int, ...], move: Move, dims: tuple[int, ...] | None = None
    ) -> Step:
        """The same work over another index space, in which a fold reduces `dims`."""
        fold = self.fold
        if fold is not None:
            inner, outer = _moved(fold.inner, move), _moved(fold.outer, move)
            fold = replace(fold, dims=fold.dims if dims is None else dims, inner=inner, outer=outer)
        parts = ("before", "after_apply", "after_finish")
        moved = {part: tuple(each.moved(move) for each in getattr(self, part)) for part in parts}
        return self.changed(shape=shape, fold=fold, **moved)


@functools.cache
def needed_helpers(body: str, helpers: str) -> str:
    """`helpers` if the statements may use one. Without any, they suit a loop of any type."""
    used = set(re.findall(r"\w+(?=\()|\b[A-Z]\w+", body))
    return helpers if used & names_in(helpers) else ""
