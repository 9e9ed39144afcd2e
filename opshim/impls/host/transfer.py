"""Moving tensors between a device and the host, by plain contiguous copies wherever possible.

Backends refuse or corrupt strided copies, so a tensor travels as the flat run of memory that it
covers and gets its strides back on the other side.
"""

import itertools
import logging
import threading

import torch
from torch import Tensor

from opshim._base.errors import raise_if_signalled
from opshim._torch.arguments import CPU, has_storage, memory_id
from opshim._torch.strides import is_dense, overlapping, span

_log = logging.getLogger(__name__)


class _Meter(threading.local):
    #: Bytes that this thread has moved so far. The router reports the difference over a call.
    bytes = 0


meter = _Meter()


def only_interleave(tensors: list[Tensor]) -> bool:
    """Whether sparse views of one range, such as a matrix's columns, have no element in common.

    It lists their elements, so it answers False where copying the whole range is no dearer.
    """
    return any(span(t) >= 8 * t.numel() for t in tensors) and _have_no_common_element(tensors)


def _have_no_common_element(tensors: list[Tensor]) -> bool:
    if len({t.dtype for t in tensors}) > 1:
        return False
    listed = []
    for tensor in tensors:
        places = torch.tensor([tensor.storage_offset()], device="cpu")
        for length, step in zip(tensor.shape, tensor.stride(), strict=True):
            places = places.unsqueeze(-1) + torch.arange(length, device="cpu") * step
        listed.append(places.unique())
    return len(torch.cat(listed).unique()) == sum(map(len, listed))


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors have an element in common. Opaque views of one base are taken to."""
    if memory_id(a) != memory_id(b):
        return False
    if not has_storage(a):
        return True
    return bool(overlapping([a, b])) and not _have_no_common_element([a, b])


def flip_lazy_bits(tensor: Tensor, like: Tensor) -> Tensor:
    """A view with the conjugate and negative bits of `like` toggled: copies may ignore them."""
    if like.is_conj():
        tensor = tensor.conj()
    return torch.ops.aten._neg_view(tensor) if like.is_neg() else tensor


def download(tensor: Tensor) -> Tensor:
    """A host copy of a contiguous tensor."""
    # Torch parses a size that is passed by name much faster.
    return _copy(torch.empty(size=tensor.shape, dtype=tensor.dtype, device=CPU), tensor)


def _copy(target: Tensor, source: Tensor) -> Tensor:
    """A counted copy between contiguous tensors."""
    if size := source.nbytes:
        meter.bytes += size
        target.copy_(source)
    return target


def whole_span(tensor: Tensor) -> Tensor:
    return tensor.as_strided((span(tensor),), (1,))


def _distinct(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """Without the repeats that `expand` made, in this tensor or in one `like` it."""
    for dim, step in enumerate((tensor if like is None else like).stride()):
        if step == 0 and tensor.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def blank_like(tensor: Tensor) -> Tensor:
    """An empty host tensor that is contiguous in just the ways that this one is.

    Kernels choose by that: `det` factors the transpose of a contiguous matrix, and its backward
    pass asks the device's tensor which it was.
    """
    strides, reach, old_reach = [0] * tensor.dim(), 1, 1
    for step, length, dim in sorted(zip(tensor.stride(), tensor.shape, itertools.count())):
        if length < 2:
            strides[dim] = reach
        elif step:
            strides[dim] = reach + (step != old_reach)
            reach, old_reach = strides[dim] * length, step * length
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cpu")


def to_host(tensor: Tensor, *, by_span: bool = False) -> Tensor:
    """A host copy, with the tensor's own strides, but for gaps, which shrink to one element.

    `by_span` copies the skipped memory too, for a backend whose own strided copy is at fault.
    """
    if tensor.is_conj() or tensor.is_neg():
        return flip_lazy_bits(to_host(flip_lazy_bits(tensor, tensor), by_span=by_span), tensor)
    if tensor.is_contiguous():
        return download(tensor)
    if not by_span and span(tensor) > _distinct(tensor).numel():
        try:
            gathered = _distinct(tensor).contiguous()
        except RuntimeError as error:
            raise_if_signalled(error)
            _log.debug("The backend cannot gather a view, so its span is read", exc_info=True)
        else:
            host = blank_like(tensor)
            # Outside the `try`: a read raises earlier kernels' errors.
            _distinct(host).copy_(download(gathered))
            return host
    return download(whole_span(tensor)).as_strided(tensor.shape, tensor.stride())


def to_device(host: Tensor, device: torch.device) -> Tensor:
    """A device copy of a host tensor, with the same strides if it is dense."""
    if host.is_conj() or host.is_neg():
        host = host.resolve_conj().resolve_neg()
    if host.is_contiguous():
        return _copy(torch.empty(size=host.shape, dtype=host.dtype, device=device), host)
    if not is_dense(host):
        return to_device(host.contiguous(), device)
    result = torch.empty_strided(host.shape, host.stride(), dtype=host.dtype, device=device)
    write_back(result, host)
    return result


def write_back(target: Tensor, host: Tensor, *, by_span: bool = False) -> None:
    """Give a device tensor the values of a host tensor of its shape and dtype."""
    if target.is_conj() or target.is_neg():
        target, host = flip_lazy_bits(target, target), flip_lazy_bits(host, target)
    host = host.resolve_conj().resolve_neg()
    if target.is_contiguous():
        _copy(target, host.contiguous())
        return
    dense = is_dense(target)
    if not (dense or by_span or span(target) <= target.numel()):
        try:
            target.copy_(to_device(host.contiguous(), target.device))
            return
        except RuntimeError as error:
            raise_if_signalled(error)
            _log.debug("The backend cannot write a view, so its span is written", exc_info=True)
    flat = whole_span(target)
    image = torch.empty(flat.shape, dtype=flat.dtype, device="cpu") if dense else download(flat)
    _distinct(image.as_strided(target.shape, target.stride())).copy_(_distinct(host, like=target))
    _copy(flat, image)
