"""Which calls are alike enough that checking one of them does for all."""

import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opshim._torch.arguments import memory_id, tensors_in, written_tensors
from opshim._torch.ops import Op
from opshim._torch.schema import describe, switch_names
from opshim._torch.strides import is_dense

# Kernels have fast paths for these. Other Scalars, such as a step size, change with every call.
_NOTABLE = frozenset({-2, -1, -0.5, 0, 0.5, 1, 2, 3, float("inf"), -float("inf")})
# Lists of integers that choose a code path as a switch does, and are not sizes.
_GEOMETRY = frozenset(
    {"dim", "dims", "kernel_size", "stride", "padding", "output_padding", "dilation"}
)
_LARGEST_SWITCH = 8
_LONGEST_LIST = 6
# Kernels split their work differently from about this many elements on.
_LARGE = 2**16


def signature(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """A hash of the op, its tensors' shapes, dtypes, layouts and aliasing, and its options."""
    schema = describe(op)
    given = schema.bind(args, kwargs)
    parts = (
        _part(given.get(a.name), "number" in a.type or "Tensor" in a.type or "float" in a.type)
        for a in schema.arguments
    )
    if not schema.written:
        return hash((op, *parts))
    # A kernel that is right on separate tensors may overwrite an input that is also its `out=`.
    memories = [memory_id(t) for t in tensors_in(given.values()) if t.layout is torch.strided]
    first: dict[int, int] = {}
    sharing = (first.setdefault(memory, len(first)) for memory in memories)
    views = (tensor._base is None for tensor in written_tensors(op, args, kwargs))
    return hash((op, *parts, *sharing, *views))


def _part(value: Any, is_data: bool) -> Any:
    if isinstance(value, Tensor):
        if value.layout is not torch.strided or value.is_nested:
            return value.dtype, value.layout
        shifted = value.storage_offset() != 0
        return value.dtype, value.shape, value.stride(), shifted, value.is_cpu, value.is_conj()
    if isinstance(value, list | tuple):
        return tuple(_part(item, is_data) for item in value)
    if isinstance(value, int | float):
        # As text, because hash(-1) == hash(-2).
        return type(value), str(value) if not is_data or value in _NOTABLE else value > 0
    return value if isinstance(value, str | torch.dtype | torch.memory_format) else type(value)


def kind(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    """A signature with classes in the place of sizes, so that an op has only so many.

    Its `repr` is the same in every process.
    """
    schema, switches = describe(op), switch_names(op)
    given = schema.bind(args, kwargs)
    parts = [
        _class_of(given.get(name), name in switches or name in _GEOMETRY) for name in schema.names
    ]
    is_large = any(tensor.numel() >= _LARGE for tensor in tensors_in(given.values()))
    library = getattr(sys.modules.get(op.namespace), "__version__", "")
    return op.name(), str(library), is_large, *parts, *_aliasing(op, given)


def _aliasing(op: Op, given: Mapping[str, Any]) -> list[Hashable]:
    """For each written argument, whether it is a view, and which others share its memory."""

    def memories(name: str) -> set[int]:
        return {memory_id(t) for t in tensors_in([given.get(name)]) if t.layout is torch.strided}

    found: list[Hashable] = []
    for name in describe(op).written:
        own = memories(name)
        is_view = any(tensor._base is not None for tensor in tensors_in([given.get(name)]))
        found.append((is_view, *(other for other in describe(op).names if own & memories(other))))
    return found


def _class_of(value: Any, is_switch: bool) -> Hashable:
    if isinstance(value, Tensor):
        return _class_of_tensor(value)
    if isinstance(value, list | tuple):
        classes = [_class_of(item, is_switch) for item in value]
        if len(classes) <= _LONGEST_LIST:
            return tuple(classes)
        return "many", *sorted(set(classes), key=repr)
    if type(value) is int:
        limit = _LARGEST_SWITCH if is_switch else 2
        return f"int {max(-limit, min(value, limit))}"
    if isinstance(value, float):
        return f"float {value if value in _NOTABLE else value > 0}"
    if isinstance(value, bool | str | torch.dtype | torch.memory_format | torch.layout):
        return str(value)
    return value.type == "cpu" if isinstance(value, torch.device) else type(value).__name__


def _class_of_tensor(tensor: Tensor) -> Hashable:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return tensor.dtype, tensor.layout
    # Sides of 0 and 1 are kept apart: they make a call empty, or make it broadcast.
    sides = tuple([min(side, 2) for side in tensor.shape])
    layout: Hashable = None
    if not tensor.is_contiguous():
        steps = [step for step, side in zip(tensor.stride(), sides, strict=True) if side > 1]
        order = sorted(range(len(steps)), key=steps.__getitem__)
        layout = is_dense(tensor), *order, *(min(step, 2) for step in steps)
    flags = tensor.storage_offset() != 0, tensor.is_cpu, tensor.is_conj(), tensor.is_neg()
    return tensor.dtype, sides, layout, *flags
