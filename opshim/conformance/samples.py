"""Chooses entries and samples, and puts a sample on a device in a given layout."""

import fnmatch
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import InputError
from opshim._torch.arguments import tensors_in
from opshim._torch.opinfo import Entry, database, tree_map
from opshim._torch.strides import dense_strides
from opshim.backends.faults import dtype_name
from opshim.conformance.results import Plan

_SPECIAL = (float("nan"), float("inf"), -float("inf"), 0.0, -0.0, 1.0, -1.0, 1e-20, 3e4, -100.0)


@dataclass
class Sample:
    """Arguments on the CPU. `for_grad` makes of a result the part that has a defined gradient."""

    index: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    for_grad: Callable[[Any], Any] = lambda result: result
    broadcasts: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((*self.args, *self.kwargs.values()))

    def __str__(self) -> str:
        def brief(x: Any) -> Any:
            return f"{dtype_name(x.dtype)}{list(x.shape)}" if isinstance(x, Tensor) else x

        parts = [str(tree_map(brief, x)) for x in self.args]
        parts += [f"{name}={tree_map(brief, x)}" for name, x in self.kwargs.items()]
        return ", ".join(parts).replace("'", "")[:200]


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"{name!r} is not a torch dtype; try float32, int64, bool or complex64")
    return dtype


def select(plan: Plan) -> list[tuple[str, str]]:
    """The entries and dtypes of a plan: those that match its patterns and that the CPU supports."""
    entries = database()
    for pattern in plan.patterns:
        if not any(fnmatch.fnmatchcase(name, pattern) for name in entries):
            raise InputError(f"no OpInfo entry matches {pattern!r}; try '*{pattern.strip('*')}*'")
    chosen = [
        (name, dtype)
        for dtype in plan.dtypes
        for name, entry in sorted(entries.items())
        if (dtype_named(dtype) in entry.supported_dtypes("cpu") or plan.decompositions)
        and (not plan.patterns or any(fnmatch.fnmatchcase(name, p) for p in plan.patterns))
    ]
    return _some(chosen, plan.slice, str(plan.seed))


def _some(items: list[Any], count: int | None, seed: str) -> list[Any]:
    if count is None or count >= len(items):
        return items
    return [items[i] for i in sorted(random.Random(seed).sample(range(len(items)), count))]


def differentiable(entry: Entry, dtype: torch.dtype) -> bool:
    return bool(
        entry.supports_autograd
        and (dtype.is_floating_point or dtype.is_complex)
        and dtype in entry.supported_backward_dtypes("cpu")
    )


def samples_of(
    entry: Entry, dtype: torch.dtype, plan: Plan, vary: Callable[[list[Sample]], list[Sample]]
) -> list[Sample]:
    """The dense samples of an entry, at most `plan.samples` of them. A seed gives the same ones."""
    torch.manual_seed(plan.seed)
    random.seed(plan.seed)
    grad = "grad" in plan.forms and differentiable(entry, dtype)
    made = entry.sample_inputs_func(entry, "cpu", dtype, grad)
    samples = [
        Sample(i, (s.input, *s.args), s.kwargs, s.output_process_fn_grad, s.broadcasts_input)
        for i, s in enumerate(made)
    ]
    samples = [s for s in samples if all(x.layout == torch.strided for x in s.tensors)]
    if largest := plan.largest:
        samples = [s for s in samples if all(x.numel() <= largest for x in s.tensors)]
    count = samples[-1].index + 1 if samples else 0
    varied = vary(samples) if plan.varied else []
    samples = _some(samples, plan.samples, f"{plan.seed} {entry.name}")
    samples += [replace(sample, index=count + i) for i, sample in enumerate(varied)]
    return [_with_special_values(s) for s in samples] if plan.special else samples


def refused_samples(entry: Entry) -> list[Sample]:
    """The samples for which the CPU is meant to raise."""
    if entry.error_inputs_func is None:
        return []
    inputs = (error.sample_input for error in entry.error_inputs_func(entry, "cpu"))
    return [Sample(i, (s.input, *s.args), s.kwargs) for i, s in enumerate(inputs)]


def _with_special_values(sample: Sample) -> Sample:
    """Scatters NaN, infinities, zeros and extremes over a third of the first two arguments."""
    chooser = random.Random(sample.index)

    def spoil(x: Any) -> Any:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            return x
        spoiled = x.detach().contiguous().clone()
        count = min((x.numel() + 2) // 3, len(_SPECIAL))
        places = chooser.sample(range(x.numel()), count)
        spoiled.view(-1)[places] = torch.tensor(chooser.sample(_SPECIAL, count)).to(x.dtype)
        return spoiled.requires_grad_(x.requires_grad)

    args = (*tree_map(spoil, sample.args[:2]), *sample.args[2:])
    return Sample(sample.index, args, sample.kwargs, sample.for_grad, sample.broadcasts)


@dataclass
class Placer:
    """Copies tensors to a device with plain contiguous copies, and takes views of those.

    The layout "given" keeps a sample's strides, offsets and aliasing. "strided" leaves a gap after
    each element and starts at an offset. "transposed" reverses the order of the dimensions in
    memory. `buffers` is all the memory that an op could write to.
    """

    device: torch.device
    layout: str
    dtypes: dict[torch.dtype, torch.dtype] = field(default_factory=dict)
    buffers: list[Tensor] = field(default_factory=list)
    _storages: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = field(default_factory=dict)

    def sample(self, name: str, sample: Sample, grad: bool) -> tuple[list[Any], dict[str, Any]]:
        def place(x: Any) -> Any:
            if isinstance(x, torch.dtype):
                return self.dtypes.get(x, x)
            if isinstance(x, Tensor):
                return self.tensor(x).detach().requires_grad_(grad and x.requires_grad)
            return x

        # tensor_split takes its indices from the CPU, whatever the device.
        moved = 1 if name == "tensor_split" else len(sample.args)
        args = [x if isinstance(x, torch.Size) else tree_map(place, x) for x in sample.args[:moved]]
        kwargs = tree_map(place, dict(sample.kwargs))
        if kwargs.get("device") is not None:
            kwargs["device"] = self.device
        return [*args, *sample.args[moved:]], kwargs

    def tensor(self, x: Tensor) -> Tensor:
        x = x.detach().resolve_conj().resolve_neg()
        if self.layout == "strided" and x.numel():
            junk = torch.full_like(x, float("nan") if x.is_floating_point() else 1)
            buffer = self._buffer(torch.stack([junk, x], -1).contiguous().view(-1))
            strides: Any = [2 * s for s in dense_strides(x.shape)]
            return buffer.as_strided(x.shape, strides, 1)
        if self.layout == "transposed" and x.numel() and x.dim():
            # A vector cannot be transposed, so it gets gaps. Unlike "strided", it has no offset.
            flipped = torch.stack([x, x], -1) if x.dim() == 1 else x.permute(*range(x.dim())[::-1])
            flipped = flipped.clone(memory_format=torch.contiguous_format)
            steps = (2,) if x.dim() == 1 else flipped.stride()[::-1]
            return self._buffer(flipped.view(-1)).as_strided(x.shape, steps, 0)
        key = (x.untyped_storage().data_ptr(), x.dtype)
        if key not in self._storages or not x.numel():
            whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())
            # `whole` is held, or a later tensor could get its address and pass for a view of it.
            self._storages[key] = self._buffer(whole), whole
        return self._storages[key][0].as_strided(x.shape, x.stride(), x.storage_offset())

    def _buffer(self, flat: Tensor) -> Tensor:
        flat = flat.to(self.dtypes.get(flat.dtype, flat.dtype), copy=True).to(self.device)
        self.buffers.append(flat)
        return flat
