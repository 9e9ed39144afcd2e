"""Samples of the kinds that OpInfo lacks: mixed dtypes, numbers, negative dims, high ranks and NaN.

They are made blindly, and the CPU decides which of them are valid.
"""

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from opshim._torch.opinfo import Entry
from opshim.conformance.samples import Sample

_OTHER_DTYPES = (torch.bool, torch.int64, torch.float16)
_RANKS = (5, 6, 8)
# Fewer elements can agree by luck, and more would be too many once dimensions are added.
_SIZES = range(4, 700)
# Elsewhere, as in linalg and grid_sample, a NaN can crash the CPU's kernel or has no one answer.
_CLASSES_FOR_NAN = ("UnaryUfuncInfo", "BinaryUfuncInfo", "ReductionOpInfo")
_NAMES_FOR_NAN = (
    *("clamp", "max*", "min*", "aminmax", "cum*", "sort", "topk", "*softmax", "logsumexp"),
    *("logaddexp2", "lerp", "addc*", "nn.functional.*_pool?d", "nn.functional.*_loss"),
    *("nn.functional.*lu", "nn.functional.hard*"),
)


def of(samples: list[Sample]) -> list[Sample]:
    return [*mixed(samples), *with_scalars(samples), *from_the_end(samples), *deep(samples)]


def _positions(sample: Sample) -> list[int]:
    return [i for i, x in enumerate(sample.args) if isinstance(x, Tensor) and x.is_floating_point()]


def _with(sample: Sample, changed: dict[int, Any]) -> Sample:
    return replace(sample, args=tuple(changed.get(i, x) for i, x in enumerate(sample.args)))


def mixed(samples: list[Sample]) -> Iterator[Sample]:
    """One sample with two floating-point tensors, with each of them in turn in other dtypes."""
    for sample in samples:
        positions = _positions(sample)[:2]
        if len(positions) == 2 and all(sample.args[i].numel() in _SIZES for i in positions):
            for position in positions:
                x = sample.args[position].detach()
                for dtype in _OTHER_DTYPES:
                    other = x > x.median() if dtype is torch.bool else x.to(dtype)
                    yield _with(sample, {position: other})
            return


def with_scalars(samples: list[Sample]) -> Iterator[Sample]:
    """One sample of several operands, with numbers and 0-d tensors of other dtypes among them."""
    for sample in samples:
        first, *others = _positions(sample) or [1]
        if first == 0 and 1 in others and sample.args[0].numel() in _SIZES:
            x, scalar = sample.args[0].detach(), torch.tensor(2.5)
            pairs = (
                *((x > x.median(), 2), (x.long(), 1.5), (x.long(), scalar.half())),
                *((x.half(), scalar), (scalar.half(), scalar), (scalar.long(), x)),
            )
            for one, other in pairs:
                yield _with(sample, {0: one} | dict.fromkeys(others, other))
            return


def with_nan(entry: Entry, samples: list[Sample]) -> Iterator[Sample]:
    """The first and the last sample of a fair size, as they are and with NaN in each operand.

    A kernel that is right on the one and wrong on the other has only NaN to be blamed for.
    """
    is_named = any(fnmatchcase(entry.name, name) for name in _NAMES_FOR_NAN)
    if not is_named and type(entry).__name__ not in _CLASSES_FOR_NAN:
        return
    usable = [s for s in samples if _positions(s)[:1] == [0] and s.args[0].numel() in _SIZES]
    for sample in usable[:1] + usable[1:][-1:]:
        yield sample
        yield _with(sample, {i: _spoiled(sample.args[i], i) for i in _positions(sample)})


def _spoiled(x: Tensor, position: int) -> Tensor:
    """NaN first, last and between, since a maximum may drop it from only one side."""
    spoiled, count = x.detach().contiguous().clone(), x.numel()
    places = [0, count // 2, count - 1] if position == 0 else [position] * (position < count)
    spoiled.view(-1)[places] = float("nan")
    return spoiled.requires_grad_(x.requires_grad)


def from_the_end(samples: list[Sample]) -> Iterator[Sample]:
    """Two samples whose second argument may be a dimension, with that counted from the end."""
    usable = [
        sample
        for sample in samples
        if len(sample.args) > 1 and isinstance(x := sample.args[0], Tensor)
        if type(dim := sample.args[1]) is int and 0 <= dim < x.dim() and x.numel() in _SIZES
    ]
    for sample in sorted(usable, key=lambda s: -s.args[0].dim())[:2]:
        yield _with(sample, {1: sample.args[1] - sample.args[0].dim()})


def deep(samples: list[Sample]) -> Iterator[Sample]:
    """The two samples of highest rank, with leading dimensions added to their tensors."""

    def first(sample: Sample) -> Any:
        x = sample.args[0]
        return x[0] if isinstance(x, (list, tuple)) and x else x

    usable = [s for s in samples if isinstance(first(s), Tensor) and first(s).numel() in _SIZES]
    for sample in sorted(usable, key=lambda s: -first(s).dim())[:2]:
        rank = first(sample).dim()
        for wanted in _RANKS:
            if wanted > rank:
                leading = [2 - axis % 2 for axis in range(wanted - rank)]
                yield replace(sample, args=tuple(_deepened(x, rank, leading) for x in sample.args))


def _deepened(x: Any, rank: int, leading: list[int]) -> Any:
    if isinstance(x, (list, tuple)) and x and isinstance(x[0], Tensor):
        return [_deepened(item, rank, leading) for item in x]
    if not isinstance(x, Tensor) or x.dim() != rank:
        return x
    copies = x.detach().expand(*leading, *x.shape).contiguous()
    if x.is_floating_point():
        # Copies that differ show a kernel that reads the wrong one, and stay in the op's domain.
        copies[1] = copies[1].flatten().roll(1).view(copies[1].shape)
    return copies.requires_grad_(x.requires_grad)
