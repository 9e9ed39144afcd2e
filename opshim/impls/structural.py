"""Views and other ops on a tensor's metadata, which can never go through the CPU."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from opshim._torch.arguments import has_storage, memory_id
from opshim._torch.dispatcher import cpu_kernel, has_kernel
from opshim._torch.ops import Op
from opshim._torch.schema import describe
from opshim.errors import Declined
from opshim.impls.transfer import flip_lazy_bits, span

aten = torch.ops.aten
Function = Callable[..., Any]


def _copy_and_resize(source: Tensor, target: Tensor) -> Tensor:
    return target.resize_(source.shape).copy_(source)


def _copy_from(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    """A copy that a backend gets wrong, as one that neither broadcasts nor tests for zero."""
    if target.dtype == torch.bool != source.dtype:
        source = source != 0
    elif source.shape == target.shape:
        raise Declined("there is no simpler copy")
    return target.copy_(source.expand(target.shape))


def _copy_past_lazy_bits(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Backends refuse to write through a conjugate or negative view, or lose the write."""
    if not (target.is_conj() or target.is_neg()):
        raise Declined("only a copy into a conjugate or negative view can be rebuilt")
    flip_lazy_bits(target, target).copy_(flip_lazy_bits(source.to(target.dtype), target))
    return target


def _is_set_to(tensor: Tensor, other: Tensor) -> bool:
    places = [(memory_id(t), t.storage_offset(), t.shape, t.stride()) for t in (tensor, other)]
    return places[0] == places[1]


def _set(tensor: Tensor, storage: Any, offset: int, size: Sequence[int], stride: Any = ()) -> Any:
    if not has_storage(tensor):
        raise Declined("this backend's tensors have no storage")
    model = torch.empty_strided(
        size, stride or torch.empty(size, device="meta").stride(), device="meta"
    )
    needed = span(model)
    if needed and (offset + needed) * tensor.element_size() > storage.nbytes():
        raise Declined("the storage would have to grow")
    cpu_kernel(aten.set_.source_Storage_storage_offset)(tensor, storage, offset, size, stride)
    return tensor


def _set_to(tensor: Tensor, source: Tensor) -> Tensor:
    if not has_storage(source):
        raise Declined("this backend's tensors have no storage")
    place = int(source.storage_offset()), source.shape, source.stride()
    return _set(tensor, source.untyped_storage(), *place)


def _resize(tensor: Tensor, size: Sequence[int], *, memory_format: Any = None) -> Tensor:
    if tensor.shape == tuple(size) and memory_format is None:
        return tensor
    fresh = torch.empty(size, dtype=tensor.dtype, device=tensor.device, memory_format=memory_format)
    if kept := min(tensor.numel(), fresh.numel()):
        fresh.as_strided((kept,), (1,)).copy_(tensor.as_strided((kept,), (1,)))
    return _set_to(tensor, fresh)


_BY_NAME: dict[str, Function] = {
    "aten::_copy_from": _copy_from,
    "aten::_copy_from_and_resize": _copy_and_resize,
    "aten::copy_": _copy_past_lazy_bits,
    "aten::is_set_to": _is_set_to,
    "aten::resize_": _resize,
    "aten::set_": lambda tensor: _set_to(tensor, tensor.new_empty(0)),
    "aten::set_.source_Storage": lambda tensor, storage: _set(
        tensor, storage, 0, (storage.nbytes() // tensor.element_size(),)
    ),
    "aten::set_.source_Storage_storage_offset": _set,
    "aten::set_.source_Tensor": _set_to,
}


@cache
def find(op: Op) -> Function | None:
    if op.name() in _BY_NAME:
        return _BY_NAME[op.name()]
    if op.namespace != "aten" or not describe(op).is_view or not has_kernel(op.name(), "CPU"):
        return None

    def view(base: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if has_storage(base):
            return cpu_kernel(op)(base, *args, **kwargs)
        # An opaque tensor: work out the geometry on the meta device, and ask for that.
        model = torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device="meta")
        wanted = op(model, *args, **kwargs)
        if wanted.dtype != base.dtype or op is aten.as_strided.default:
            raise Declined("this view of an opaque tensor cannot be built from as_strided")
        offset = base.storage_offset() + wanted.storage_offset()
        return base.as_strided(wanted.shape, wanted.stride(), offset)

    return view
