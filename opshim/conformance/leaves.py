"""Remakes the data behind `predict`: `python -m opshim.conformance.leaves`."""

import json
from collections.abc import Callable
from typing import Any

import torch

from opshim._torch.arguments import map_tensors, tensors_in
from opshim._torch.modes import Mode
from opshim._torch.ops import Op
from opshim._torch.schema import describe
from opshim.conformance import cases, exercises, samples, shadow
from opshim.conformance.results import Plan
from opshim.impls.decompositions import predict, registry

# Every backend can make and copy tensors, and read one number.
_BASICS = ("empty", "copy", "clone", "_local_scalar_dense", "lift_fresh", "_unsafe_view")


class _Calls(Mode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not describe(op).is_view and not any(word in op.name() for word in _BASICS):
            self.names.add(op.name().removeprefix("aten::"))
        return op(*args, **(kwargs or {}))


class _Collector(shadow.Shadow):
    """Notes, for each decomposition, all the ops that it calls on float32 or integer samples."""

    def __init__(self) -> None:
        super().__init__()
        self.leaves: dict[str, dict[int, set[str]]] = {}

    def compare(self, op: Op, args: Any, kwargs: Any) -> None:
        tensors = tensors_in(args)
        if any(x.dtype == torch.float64 or not x.numel() for x in tensors):
            return
        for i, function in enumerate(registry.written_for(op)):
            # The first call fills the caches of tables, which are made on the host too.
            if cases.unless_refused(_calls_of, function, args, kwargs) is not None:
                names = _calls_of(function, args, kwargs)
                self.leaves.setdefault(op.name(), {}).setdefault(i, set()).update(names)


def _calls_of(function: Callable[..., Any], args: Any, kwargs: Any) -> set[str]:
    args = map_tensors(torch.clone, args)
    with _Calls() as calls:
        function(*args, **kwargs)
    return calls.names


def collect() -> dict[str, list[str]]:
    plan = Plan(forms=["value", "grad"], layouts=["given"], samples=12, largest=5000)
    collector = _Collector()
    checker = shadow.DecompositionChecker(plan, collector)
    for name, dtype in samples.select(plan):
        checker.check(name, dtype)
    with collector:
        exercises.run_all()
    found = collector.leaves
    for name, call in exercises.without_cpu_kernel().items():
        found[name] = {0: _calls_of(call, (), {})}
    # This one calls its own 2-D form, so it cures a fault but cannot stand in for a missing kernel.
    found.pop("aten::convolution", None)
    found.pop("aten::abs", None)  # It serves only integers, and forecasts are for float32.
    return {name: [" ".join(sorted(way)) for way in found[name].values()] for name in sorted(found)}


if __name__ == "__main__":
    lines = [f" {json.dumps(name)}: {json.dumps(ways)}" for name, ways in collect().items()]
    predict.LEAVES.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8", newline="\n")
