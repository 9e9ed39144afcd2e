"""Records a run of many ops, keeping each loop in a form that can be fused."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from opshim.impls.opencl.codegen.folds import Pass
from opshim.impls.opencl.codegen.operands import Argument, Bound
from opshim.impls.opencl.codegen.statements import Temporary, converted
from opshim.impls.opencl.fusion.steps import (
    NO_BLOCK,
    Access,
    Arguments,
    Fold,
    Statement,
    Step,
    accesses_in,
    needed_helpers,
)
from opshim.impls.opencl.runtime.dtypes import scalar
from opshim.impls.opencl.runtime.memory import block_of
from opshim.impls.opencl.runtime.recording import Recording, Varying

# Statements with these depend on the kernel around them.
_TIED = re.compile(r"\b(T_\w+|ACC\w*|layout|return|get_\w+_id|\w+_(data|at|held))\b")


class Capture(Recording):
    def __init__(self) -> None:
        super().__init__()
        self.seeds: list[Varying] = []
        self.note_loop = self._note
        self.steps: list[Step] = []
        self._loops: dict[int, Step] = {}  # by their first launch
        self._ops = self._launches = self._blocks = 0

    def end_op(self, written: Iterable[int]) -> None:
        """Closes one op of the graph, which may have written its own blocks and `written`."""
        fresh = reversed(self.fresh)
        own = {next(fresh) for _ in range(len(self.fresh) - self._blocks)}.union(written)
        # Views and sizes do not count, so that symbolic sizes change nothing in the fusion.
        self._ops += self._launches < len(self.launches)
        while self._launches < len(self.launches):
            step = self._loops.pop(self._launches, None)
            if step is None:
                launch = self.launches[self._launches]
                blocks = frozenset(serial for _, serial in launch.blocks)
                step = Step(self._ops, [launch], touched=(blocks, blocks & own))
            step.op = self._ops
            self.steps.append(step)
            self._launches += len(step.launches or ())
        self._blocks = len(self.fresh)

    def _note(self, name: str, first: int, args: Any, kwargs: Any) -> None:
        launches = self.launches[first:]
        # A loop that is left out here stays as it was recorded.
        if self.replayable and launches:
            step = getattr(self, f"_{name}")(*args, **kwargs)
            if step is not None:
                step.launches = launches
                self._loops[first] = step

    def _each(
        self,
        shape: Sequence[int],
        body: str,
        /,
        *,
        compute: torch.dtype = torch.float32,
        checks: str | None = None,
        helpers: str = "",
        vectorize: bool = True,
        general: bool = False,
        steps: int = 1,
        more: Mapping[str, Argument] | None = None,
        **given: Argument,
    ) -> Step | None:
        arguments = self._described(shape, {**given, **(more or {})}, compute)
        if arguments is None or not vectorize or steps > 1:
            return None
        temporaries = [v.expression for v in arguments.values() if isinstance(v, Temporary)]
        text = " ".join([body, *temporaries])
        roles = {access.role for access in accesses_in(arguments)}
        if _TIED.search(text) or not roles <= {"read", "write", "update"}:
            return None
        stored = frozenset(n for n, v in arguments.items() if type(v) is Access and v.stores)
        helpers, copies = needed_helpers(text, helpers), _copies(body, arguments, compute)
        whole = Statement(body, arguments, compute, helpers, checks, stored, copies)
        return Step(self._ops, None, tuple(shape), (whole,))

    def _fold(
        self,
        shape: Sequence[int],
        dims: Sequence[int],
        *passes: Pass,
        inner: Mapping[str, Argument],
        outer: Mapping[str, Argument],
        finish: str = "",
        apply: str = "",
        compute: torch.dtype,
        checks: str | None = None,
        helpers: str = "",
    ) -> Step | None:
        along, rows = (self._described(shape, each, compute) for each in (inner, outer))
        if along is None or rows is None:
            return None
        text = " ".join([finish, apply, *(one.step + one.then for one in passes)])
        if "T_" in text or any(isinstance(v, Temporary) for v in (*along.values(), *rows.values())):
            return None
        fold = Fold(tuple(dims), passes, along, rows, finish, apply, compute, checks, helpers)
        return Step(self._ops, None, tuple(shape), fold=fold)

    def _described(
        self, shape: Sequence[int], given: Mapping[str, Argument], compute: torch.dtype
    ) -> Arguments | None:
        """The arguments with no tensor among them, since memory must be freed as usual."""
        bound = Bound(shape, given, compute, None, "")
        found: dict[str, Any] = {}
        for name, value in given.items():
            if name in bound.operands:
                role, tensor, _, dtype = bound.operands[name]
                strides = tuple(
                    s * (n > 1) for n, s in zip(shape, bound.strides[name], strict=True)
                )
                if tensor is None:
                    found[name] = Access(role, NO_BLOCK, torch.int32, 0, strides)
                elif tensor.numel():
                    block, offset = block_of(tensor).serial, int(tensor.storage_offset())
                    found[name] = Access(role, block, dtype or tensor.dtype, offset, strides)
                else:
                    return None
            elif isinstance(value, Varying):
                if (value.whole or value) in self.seeds:
                    return None
                found[name] = value.data  # A graph's numbers are part of its plan's key.
            else:
                found[name] = scalar(value, compute) if isinstance(value, float) else value
        return found


def _copies(body: str, arguments: Arguments, compute: torch.dtype) -> bool:
    """Whether this is the loop of `elementwise.move`."""
    is_alike = [access.dtype for access in accesses_in(arguments)] == [compute] * 2
    return is_alike and body == f"out = {converted(converted('a', compute), compute)};"
