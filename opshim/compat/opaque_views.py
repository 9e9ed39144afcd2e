"""True views on a backend whose own are partly copies.

DirectML shares memory with a view that starts at its base's first element. A view at an offset is
a copy, which it keeps in step with the one tensor that it was taken from, and which reports an
offset of zero. So a slice of a slice, or of a reshaped tensor, loses writes in both directions.
Here every view is taken straight from its allocation, at an offset that opshim keeps.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import UnsupportedOpError
from opshim._base.patches import around, record, replace
from opshim._torch import opaque
from opshim._torch.dispatcher import Kernel, Kernels, composite_kernel
from opshim._torch.modes import replay_views
from opshim._torch.strides import span
from opshim.backends.live import Backend
from opshim.impls import structural
from opshim.routing.state import state

aten = torch.ops.aten
_as_strided = aten.as_strided.default
_MOST_DIMS = 8
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.unfold.default)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


def install(stack: ExitStack, backend: Backend) -> None:
    stack.callback(opaque.forget_locations)
    kernels, key = Kernels(stack), backend.key
    record(stack, "view replay", replay_views, replay_views(True))
    kernels.intercept(_as_strided, key, lambda native, args, kwargs: _view(native, *args, **kwargs))
    replacements: dict[Any, Any] = {
        aten.alias.default: _alias,
        aten._reshape_alias.default: _as_strided,
        aten.as_strided_.default: _restride,
        aten.resize_.default: _resize,
        aten.set_.source_Tensor: lambda tensor, source: opaque.point_at(tensor, _alias(source)),
        **{op: partial(structural.opaque_view, op) for op in _RESHAPES},
        **{op: composite_kernel(op) for op in _SPLITS},
    }
    for op, kernel in replacements.items():
        kernels.override(op.name(), key, kernel)
    # The backend's own `reshape` copies without the dispatcher, and so past every rule.
    if reshape := composite_kernel(aten.reshape.default):
        kernels.override("aten::reshape", key, reshape)
        kernels.override("aten::reshape", "Autograd" + key, reshape)
    _follow_shallow_copies(stack, backend.device_type)
    _show_offsets(stack)


def _view(
    native: Kernel,
    base: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
) -> Tensor:
    """`as_strided`. C++ sees an offset of zero, so the one that it gives counts from `base`."""
    allocation, offset, _ = opaque.locate(base)
    offset += storage_offset or 0
    if offset < 0:
        raise RuntimeError(f"as_strided: invalid storage offset {offset}")
    if len(size) > _MOST_DIMS:
        # A kernel's own views come here unchecked, and these would corrupt the backend's heap.
        raise RuntimeError(f"the device cannot hold more than {_MOST_DIMS} dimensions")
    is_copy = offset > 0 and 0 not in size
    view = native(allocation.root, size, stride, offset if is_copy else 0)
    torch._C._set_neg(view, base.is_neg())
    allocation.has_offset_views |= is_copy
    opaque.set_location(view, opaque.Location(allocation, offset, is_view=True))
    # Autograd would otherwise redo a written view by its offset. The switch is for one thread.
    replay_views(True)
    return view


def _alias(tensor: Tensor) -> Tensor:
    return _as_strided(tensor, tensor.shape, tensor.stride())


def _restride(tensor: Tensor, *geometry: Any) -> Tensor:
    """`as_strided_`. The backend's own changes the tensors that were detached from this one too."""
    return opaque.point_at(tensor, _as_strided(tensor, *geometry))


def _resize(tensor: Tensor, size: Sequence[int], *, memory_format: Any = None) -> Tensor:
    if tensor.shape == tuple(size) and memory_format is None:
        return tensor
    wanted = torch.empty(size, device="meta", memory_format=memory_format)
    allocation, offset, _ = opaque.locate(tensor)
    room = max(span(allocation.root) - offset, 0)
    if wanted.numel() <= room:
        return _restride(tensor, size, wanted.stride())
    grown = torch.empty_strided(size, wanted.stride(), dtype=tensor.dtype, device=tensor.device)
    if room:
        _as_strided(grown, (room,), (1,)).copy_(_as_strided(tensor, (room,), (1,)))
    return opaque.point_at(tensor, grown)


def publish(written: Tensor, copy: Kernel) -> None:
    """Let the views at an offset see a write that the backend does not connect with them."""
    location = opaque.location_of(written)
    if location is None or not location.is_view:
        return
    if location.offset:
        refuse_wide_integers(written)
    elif location.allocation.has_offset_views:
        # Any write through a view at an offset makes the backend refresh all of them.
        element = _as_strided(location.allocation.root, (1,), (1,), 1)
        if element.dtype is torch.int64:
            refuse_wide_integers(element)
            element.add_(element.new_zeros(1))  # A copy of int64 is a gap, and may be the caller.
        else:
            copy(element, copy(torch.empty_like(element), element))


def refuse_wide_integers(values: Tensor) -> None:
    """What is written through a view at an offset reaches the allocation with only 32 bits."""
    if values.dtype is not torch.int64 or not values.numel():
        return
    if torch.maximum(values, ~values).max().item() >= 2**31:
        reason = "an int64 beyond 32 bits cannot be written to a part of a tensor on this device"
        if state.trial is not None:
            state.trial.fail(reason)
        raise UnsupportedOpError(f"{reason}: write the whole tensor, or build it on the CPU")


def _follow_shallow_copies(stack: ExitStack, device_type: str) -> None:
    """These are followed from Python: torch refuses to subclass what a Python kernel has made."""

    def follow(source: Any, copy: Any) -> Any:
        with torch._C.DisableTorchFunction():
            if all(isinstance(t, Tensor) and t.device.type == device_type for t in (source, copy)):
                opaque.set_location(copy, opaque.locate(source))
            else:
                opaque.set_location(copy, None)
        return copy

    @around(stack, Tensor, "detach")
    def detach(original: Any, tensor: Tensor) -> Tensor:
        return follow(tensor, original(tensor))

    data: Any = Tensor.data

    def set_data(tensor: Tensor, source: Tensor) -> None:
        data.__set__(tensor, source)
        follow(source, tensor)

    replace(stack, Tensor, "data", property(lambda t: follow(t, data.__get__(t)), set_data))

    @around(stack, Tensor, "as_subclass")
    def as_subclass(original: Any, tensor: Tensor, cls: type) -> Tensor:
        with torch._C.DisableTorchFunction():
            alias = aten.alias(tensor) if tensor.device.type == device_type else None
        if alias is None:
            return original(tensor, cls)
        alias.__class__ = cls
        return alias


class _Relative(int):
    """An offset that already counts from the tensor. `__torch_function__` repeats the call."""


def _show_offsets(stack: ExitStack) -> None:
    """Give Python the offsets that the CPU would have."""

    @around(stack, Tensor, "storage_offset")
    def storage_offset(original: Any, tensor: Tensor) -> int:
        location = opaque.location_of(tensor)
        return original(tensor) if location is None else location.offset

    def as_strided(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        offset = args[3] if len(args) > 3 else kwargs.get("storage_offset")
        location = opaque.location_of(args[0]) if args else None
        if location is None or offset is None or isinstance(offset, _Relative):
            return original(*args, **kwargs)
        kwargs["storage_offset"] = _Relative(offset - location.offset)
        return original(*args[:3], **kwargs)

    for owner, name in ((Tensor, "as_strided"), (Tensor, "as_strided_"), (torch, "as_strided")):
        around(stack, owner, name)(as_strided)
