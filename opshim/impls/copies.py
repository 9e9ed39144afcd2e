"""A copy that a backend gets wrong, or takes through the CPU, as simpler ones."""

import torch
from torch import Tensor

from opshim._base.errors import Declined
from opshim.impls.host.transfer import flip_lazy_bits

_FEW_DIMS = 5


def copy_from(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    """`_copy_from`, as a copy that neither broadcasts nor tests for zero."""
    if target.dtype == torch.bool != source.dtype:
        source = source != 0
    elif source.shape == target.shape:
        raise Declined("there is no simpler copy")
    return target.copy_(source.expand(target.shape))


def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """`copy_`, as copies of one dtype, with few strides, and into no conjugate view."""
    if target.is_conj() or target.is_neg():
        flip_lazy_bits(target, target).copy_(flip_lazy_bits(source.to(target.dtype), target))
    elif source.dtype != target.dtype and (source.is_cpu or target.is_cpu):
        target.copy_(source.cpu().to(target.dtype))
    elif source.dtype != target.dtype:
        target.copy_(_converted(source, target.dtype))
    elif target.dim() > _FEW_DIMS:
        _copy_in_few_dims(target, source.expand(target.shape))
    else:
        raise Declined("there is no simpler copy")
    return target


def _converted(source: Tensor, dtype: torch.dtype) -> Tensor:
    if source.dim() > _FEW_DIMS:
        return source.reshape(-1).to(dtype).view(source.shape)
    if dtype is torch.bool:
        return source != 0
    if source.dtype is torch.bool:
        wide = torch.float32 if dtype.is_floating_point else torch.int64
        one, zero = (source.new_full((), value, dtype=wide) for value in (1, 0))
        return torch.where(source, one, zero).to(dtype)
    if dtype is torch.float16 and source.dtype is torch.float32:
        # A backend's bare copy, so that this one is not rounded all over again.
        result = torch.empty(source.shape, dtype=dtype, device=source.device)
        return result.copy_(_rounded_to_half(source))
    raise Declined("there is no simpler conversion")


def _rounded_to_half(x: Tensor) -> Tensor:
    """The nearest float16 values, still as float32. Direct3D's own cast rounds toward zero."""
    scaled = x * (2**13 + 1)  # Veltkamp's splitting: this keeps the leading 11 bits.
    size = x.abs()
    rounded = torch.where(size < 2**-14, (x * 2**24).round() * 2**-24, scaled - (scaled - x))
    return torch.where(size >= 65520, x * float("inf"), rounded)


def _copy_in_few_dims(target: Tensor, source: Tensor) -> None:
    order = sorted(range(target.dim()), key=target.stride, reverse=True)
    dims: list[tuple[int, int, int]] = []
    for size, into, outof in ((target.shape[d], target.stride(d), source.stride(d)) for d in order):
        if dims and dims[-1][1:] == (into * size, outof * size):
            dims[-1] = dims[-1][0] * size, into, outof
        elif size != 1:
            dims.append((size, into, outof))
    sizes, intos, outofs = zip(*dims or [(1, 1, 1)], strict=True)
    target, source = target.as_strided(sizes, intos), source.as_strided(sizes, outofs)
    if target.dim() <= _FEW_DIMS:
        target.copy_(source)
        return
    shortest = sizes.index(min(sizes))
    for part, values in zip(target.unbind(shortest), source.unbind(shortest), strict=True):
        _copy_in_few_dims(part, values)
