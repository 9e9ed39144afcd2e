"""Views and other ops on a tensor's metadata, which can never go through the CPU."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import Declined
from opshim._torch.arguments import has_storage, memory_id
from opshim._torch.dispatcher import cpu_kernel, has_kernel
from opshim._torch.ops import Op
from opshim._torch.schema import describe
from opshim._torch.strides import span
from opshim.impls import copies

aten = torch.ops.aten
Function = Callable[..., Any]


def _copy_and_resize(source: Tensor, target: Tensor) -> Tensor:
    return target.resize_(source.shape).copy_(source)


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
    "aten::_copy_from": copies.copy_from,
    "aten::_copy_from_and_resize": _copy_and_resize,
    "aten::copy_": copies.copy,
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
        if op is aten.as_strided.default:
            raise Declined("every view of an opaque tensor is built from as_strided")
        return opaque_view(op, base, *args, **kwargs)

    return view


def opaque_view(op: Op, base: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A view of a tensor that has no storage, by way of `as_strided`."""
    hashable = (tuple(arg) if isinstance(arg, list) else arg for arg in args)
    size, stride, offset = _geometry(op, base.shape, base.stride(), base.dtype, *hashable, **kwargs)
    if not offset:
        return aten.as_strided.default(base, size, stride)
    return base.as_strided(size, stride, base.storage_offset() + offset)


@lru_cache(maxsize=4096)
def _geometry(
    op: Op, size: Any, stride: Any, dtype: torch.dtype, /, *args: Any, **kwargs: Any
) -> tuple[Any, Any, int]:
    view = op(torch.empty_strided(size, stride, dtype=dtype, device="meta"), *args, **kwargs)
    if view.dtype != dtype:
        raise Declined("this view of an opaque tensor cannot be built from as_strided")
    return view.shape, view.stride(), view.storage_offset()
