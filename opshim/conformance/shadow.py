"""Holds every decomposition to the CPU's kernel, on the CPU, so on any release of torch.

A device only ever runs the decompositions that it needs. Here each op that a sample reaches is run
once by its kernel and once by each of its decompositions.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import Declined
from opshim._torch.arguments import CPU, map_tensors, tensors_in, with_tensors_for_numbers
from opshim._torch.dispatcher import Kernel, composite_kernel, has_kernel
from opshim._torch.modes import Mode, honour_lazy_bits
from opshim._torch.ops import Op
from opshim._torch.schema import describe
from opshim.compare import closeness
from opshim.conformance import cases, reasons, samples
from opshim.conformance.cases import Case
from opshim.conformance.loop import EntryLoop, Problems
from opshim.conformance.results import Outcome, Plan
from opshim.impls import decompositions, variants


class Shadow(Mode):
    """While it is active, `problems` collects (kind, message), and `served` the ops compared."""

    def __init__(self) -> None:
        super().__init__()
        self.problems: list[tuple[str, str]] = []
        self.served: set[str] = set()
        self.declined: set[str] = set()

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        honour_lazy_bits()
        kwargs = kwargs or {}
        args = with_tensors_for_numbers(op, args)
        tensors = tensors_in((*args, *kwargs.values()))
        if not all(x.is_cpu and x.layout == torch.strided for x in tensors):
            return op(*args, **kwargs)
        if decompositions.find(op):
            self.compare(op, args, kwargs)
        if tensors and _hides_kernels(op):
            with self:
                return composite_kernel(op)(*args, **kwargs)  # type: ignore[misc]
        return op(*args, **kwargs)

    def compare(self, op: Op, args: Any, kwargs: Any) -> None:
        reference = functools.partial(cases.unless_refused, _observe, op, op, args, kwargs)
        expected, precise = reference(False), functools.cache(lambda: reference(True))
        functional = variants.functional_of(op)
        names = {op.name(), (functional or op).name()}
        for function in decompositions.find(op):
            try:
                actual = _observe(op, function, args, kwargs)
            except Declined:
                self.declined |= names if expected is not None else set()
                continue
            except Exception as error:
                if expected is not None:
                    self.problems.append(("raised", f"{op.name()}: {error!r}"))
                continue
            self.served |= names
            if expected is None:
                self.problems.append(("wrong", f"{op.name()}: accepts what the CPU refuses"))
            elif message := closeness.difference(actual, expected, precise) or _layout(
                actual, expected
            ):
                self.problems.append(("wrong", f"{op.name()}: {message}"))


@functools.cache
def _hides_kernels(op: Op) -> bool:
    """Whether the op is a composite that may call kernels which a mode would otherwise not see."""
    words = ("cum", "index_put", "embedding", "pool", "unique")
    is_composite = composite_kernel(op) is not None and not has_kernel(op.name(), "CPU")
    return is_composite and not describe(op).is_view and any(word in op.name() for word in words)


def _observe(op: Op, function: Kernel, args: Any, kwargs: Any, double: bool = False) -> Any:
    """A call on copies of its arguments: its results, and those copies afterwards."""
    placer = samples.Placer(CPU, "given", cases.DOUBLE if double else {})
    args, kwargs = map_tensors(placer.tensor, (args, kwargs))
    with torch.random.fork_rng(devices=[]) if describe(op).is_random else contextlib.nullcontext():
        result = function(*args, **kwargs)
    seen = cases.labelled("result", result)
    unspecified = reasons.unspecified_results(op, args)
    seen = [item for i, item in enumerate(seen) if i not in unspecified]
    return seen + cases.labelled("argument", tensors_in((*args, *kwargs.values())))


def _layout(actual: closeness.Labelled, expected: closeness.Labelled) -> str | None:
    """A caller may `view` what the CPU returns contiguous."""
    for (label, got), (_, want) in zip(actual, expected, strict=True):
        if isinstance(want, Tensor) and want.is_contiguous() and not got.is_contiguous():
            return f"{label} is not contiguous"
    return None


class DecompositionChecker(EntryLoop):
    """Checks the decompositions of every op that an entry's samples reach."""

    def __init__(self, plan: Plan, shadow: Shadow | None = None) -> None:
        """A `shadow` that is given keeps the ops of all the entries."""
        super().__init__(plan)
        self._given = shadow

    def cases(self, entry: str, dtype: str) -> list[Case]:
        self._shadow = self._given or Shadow()
        # The samples of a dtype that the CPU refuses are wanted too, where they can be made.
        found: list[Case] = []
        cases.unless_refused(found.extend, super().cases(entry, dtype))
        return found or cases.refused_cases(entry, self.plan)

    def run(self, case: Case) -> Problems:
        cases.unless_refused(case.run, CPU, within=self._shadow)
        problems, self._shadow.problems = self._shadow.problems, []
        return problems

    def complete(self, outcome: Outcome) -> None:
        served, declined = self._shadow.served, self._shadow.declined
        outcome.routes = {"decomposition": sorted(served), "cpu": sorted(declined)}
        if not (outcome.failures or served or declined):
            outcome.status, outcome.reason = "skipped", "it reaches no op that has a decomposition"
