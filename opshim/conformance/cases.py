"""An entry's cases: each of its samples in each form and layout, ready to run on any device."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opshim._torch.arguments import tensors_in
from opshim._torch.modes import without_modes
from opshim._torch.opinfo import database, tree_leaves, tree_map
from opshim.compare.closeness import Labelled
from opshim.conformance import samples, variations
from opshim.conformance.results import Plan
from opshim.conformance.samples import Placer, Sample

_log = logging.getLogger(__name__)
_CPU = torch.device("cpu")
DOUBLE = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}


@dataclass
class Case:
    """One sample in one form and layout. `run` gives everything about it that can be compared."""

    name: str
    sample: Sample
    form: str
    layout: str
    #: Take `out=` by its definition, which a few CPU kernels break for a strided tensor.
    by_copy: bool = False

    def __str__(self) -> str:
        return f"{self.form}, {self.layout}, sample {self.sample.index}: {self.sample}"

    def run(self, device: torch.device, double: bool = False, within: Any = None) -> Labelled:
        """`within` is a context for the op and its backward pass alone."""
        entry = database()[self.name]
        placer = Placer(device, self.layout, DOUBLE if double else {})
        args, kwargs = placer.sample(self.name, self.sample, grad=self.form == "grad")
        function = entry.inplace_variant if self.form == "inplace" else entry.op
        targets = tensors_in(args[:1]) if self.form == "inplace" else []
        if self.form == "out":
            kwargs["out"] = self._outputs(placer)
            targets = tensors_in([kwargs["out"]])
            function = functools.partial(_copied_out, function) if self.by_copy else function
        _seed(device)
        with within or contextlib.nullcontext():
            result = function(*args, **kwargs)
            grads = (
                self._gradients(result, [*args, *kwargs.values()], placer)
                if self.form == "grad"
                else []
            )
        seen = labelled("result", result) + labelled("gradient", grads)
        if targets:
            same = [x is target for x, target in zip(tensors_in([result]), targets, strict=False)]
            seen += labelled("returns its argument", same)
        return seen + labelled("memory of input", placer.buffers)

    def _outputs(self, placer: Placer) -> Any:
        """Arguments for `out=`: empty ones to be resized, or strided ones full of other values."""
        args, kwargs = Placer(_CPU, "given", placer.dtypes).sample(self.name, self.sample, False)
        with without_modes():
            result = database()[self.name].op(*args, **kwargs)

        def output(like: Tensor) -> Tensor:
            if self.layout == "strided":
                return placer.tensor(torch.ones(like.shape, dtype=like.dtype))
            return torch.empty(0, dtype=like.dtype, device=placer.device)

        return output(result) if isinstance(result, Tensor) else tuple(map(output, result))

    def _gradients(self, result: Any, inputs: Any, placer: Placer) -> Any:
        outputs = [x for x in tensors_in([self.sample.for_grad(result)]) if x.requires_grad]
        leaves = [x for x in tensors_in(inputs) if x.requires_grad]
        if not outputs or not leaves:
            return []
        generator = torch.Generator().manual_seed(1)
        # Eighths are exact in every dtype, so the float64 run starts from the same numbers.
        weights = [
            placer.tensor((torch.randint(-16, 17, x.shape, generator=generator) / 8).to(x.dtype))
            for x in outputs
        ]
        weights = [w.cpu() if x.is_cpu else w for w, x in zip(weights, outputs, strict=True)]
        return torch.autograd.grad(outputs, leaves, weights, allow_unused=True)


def unless_refused(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The result, or None if the call raises, as many samples do in some form or dtype."""
    try:
        return function(*args, **kwargs)
    except Exception:
        _log.debug("a sample is refused", exc_info=True)
        return None


def _copied_out(function: Callable[..., Any], *args: Any, out: Any, **kwargs: Any) -> Any:
    results = tensors_in([function(*args, **kwargs)])
    for target, result in zip(tensors_in([out]), results, strict=True):
        target.resize_(result.shape).copy_(result)
    return out


def _seed(device: torch.device) -> None:
    # torch.manual_seed saves a stack trace for each accelerator, which costs more than most cases.
    torch.default_generator.manual_seed(0)
    if seed_all := getattr(getattr(torch, device.type, None), "manual_seed_all", None):
        seed_all(0)


def labelled(label: str, value: Any) -> list[tuple[str, Any]]:
    def fetch(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        x = x.detach().cpu()
        return x.resolve_conj().resolve_neg() if x.layout == torch.strided else x.to_dense()

    return [(f"{label} {i}", x) for i, x in enumerate(tree_leaves(tree_map(fetch, value)))]


def cases_of(name: str, dtype_name: str, plan: Plan) -> Iterator[Case]:
    entry, dtype = database()[name], samples.dtype_named(dtype_name)
    grad = "grad" in plan.forms and samples.differentiable(entry, dtype)

    def vary(given: list[Sample]) -> list[Sample]:
        return [*variations.of(given), *(variations.with_nan(entry, given) if plan.nan else ())]

    for sample in samples.samples_of(entry, dtype, plan, vary):
        possible = {
            "value": True,
            "grad": grad,
            "inplace": entry.inplace_variant is not None and not sample.broadcasts,
            "out": entry.supports_out,
        }
        for form in plan.forms:
            if possible.get(form):
                yield from (Case(name, sample, form, layout) for layout in plan.layouts)
    yield from refused_cases(name, plan)


def refused_cases(name: str, plan: Plan) -> list[Case]:
    refused = samples.refused_samples(database()[name]) if "errors" in plan.forms else []
    return [Case(name, sample, "errors", "given") for sample in refused]
