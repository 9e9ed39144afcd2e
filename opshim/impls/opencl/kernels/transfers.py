"""`copy_` in all its forms: to the device, from it, and within it, with any strides and dtypes."""

import torch
from torch import Tensor

from opshim._base.errors import Declined
from opshim._base.logs import ignoring
from opshim._torch.strides import is_dense, span
from opshim.impls.host.transfer import flip_lazy_bits
from opshim.impls.opencl.codegen.elementwise import elementwise, move
from opshim.impls.opencl.runtime import layout
from opshim.impls.opencl.runtime.context import current, no_replay
from opshim.impls.opencl.runtime.dtypes import bits_dtype
from opshim.impls.opencl.runtime.memory import MAX_ELEMENTS, MAX_RANK, block_of, check_size, empty
from opshim.impls.opencl.runtime.programs import effort_of, program, shrinking
from opshim.impls.opencl.runtime.replay import replayed
from opshim.impls.shapes import merged_dims

_TILE = 32
_TILED_FROM = 1 << 14


def copy(target: Tensor, source: Tensor) -> None:
    if source.is_cpu:
        _upload(target, source)
    elif target.is_cpu:
        _download(target, source)
    elif source.is_conj() or target.is_conj() or source.is_neg() or target.is_neg():
        no_replay()  # plans do not tell these bits apart
        _copy_lazy(target, source)
    else:
        _copy_within(target, source)


def _byte_offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _upload(target: Tensor, source: Tensor) -> None:
    no_replay()
    direct = is_dense(target) and not target.is_conj() and not target.is_neg()
    staged = target if direct else empty(target.shape, target.dtype)
    if not _same_layout(source, staged):
        host = torch.empty_strided(staged.shape, staged.stride(), dtype=staged.dtype, device="cpu")
        source = host.copy_(source)
    if staged.numel():
        current().write(block_of(staged), _byte_offset(staged), source)
    if not direct:
        copy(target, staged)


def _download(target: Tensor, source: Tensor) -> None:
    no_replay()
    if not source.numel():
        target.copy_(torch.empty(source.shape, dtype=source.dtype, device="cpu"))
        return
    runtime = current()
    if is_dense(source) and _same_layout(target, source):
        runtime.read(block_of(source), _byte_offset(source), target)
        return
    plain = flip_lazy_bits(source, source)
    if span(plain) > 4 * plain.numel() + 4096:
        # Gathering first is cheaper than reading all that lies between the elements.
        with ignoring(Declined):
            gathered = empty(plain.shape, plain.dtype)
            _copy_within(gathered, plain)
            plain = gathered
    host = torch.empty(span(plain), dtype=plain.dtype, device="cpu")
    runtime.read(block_of(plain), _byte_offset(plain), host)
    target.copy_(flip_lazy_bits(host.as_strided(plain.shape, plain.stride()), source))


def _same_layout(a: Tensor, b: Tensor) -> bool:
    return (
        a.dtype == b.dtype
        and a.shape == b.shape
        and (a.stride() == b.stride() or (a.is_contiguous() and b.is_contiguous()))
        and not (a.is_conj() or b.is_conj() or a.is_neg() or b.is_neg())
    )


def _copy_lazy(target: Tensor, source: Tensor) -> None:
    plain = flip_lazy_bits(target, target)
    _copy_within(plain, flip_lazy_bits(source, source))
    parts = torch.view_as_real(plain) if plain.is_complex() else plain
    if source.is_neg() != target.is_neg():
        elementwise("-a", {"a": parts}, out=parts)
    if plain.is_complex() and source.is_conj() != target.is_conj():
        elementwise("-a", {"a": parts[..., 1]}, out=parts[..., 1])


@replayed
def _copy_within(target: Tensor, source: Tensor) -> None:
    storages = (t.untyped_storage().nbytes() // t.element_size() for t in (target, source))
    largest = max(storages)
    whole = largest >= MAX_ELEMENTS and _same_layout(target, source) and is_dense(target)
    if whole and not layout.may_overlap(target, source):
        places = (block_of(target), _byte_offset(target), block_of(source))
        current().copy(*places, _byte_offset(source), target.nbytes)
        return
    check_size(largest)
    if target.dtype == source.dtype and target.element_size() <= 8:
        if not _transposed(target, source):
            move(target, source)
    elif target.is_complex() or source.is_complex():
        _copy_complex(target, source)
    else:
        elementwise("a", {"a": source}, compute=source.dtype, out=target)


def _copy_complex(target: Tensor, source: Tensor) -> None:
    if not target.is_complex():
        real, imaginary = torch.view_as_real(source).unbind(-1)
        if target.dtype is torch.bool:
            elementwise("a != 0 || b != 0", {"a": real, "b": imaginary}, out=target)
        else:
            _copy_within(target, real)
    elif source.is_complex():
        _copy_within(torch.view_as_real(target), torch.view_as_real(source))
    else:
        real, imaginary = torch.view_as_real(target).unbind(-1)
        _copy_within(real, source)
        move(imaginary, 0)


@shrinking
def _transposed(target: Tensor, source: Tensor) -> bool:
    """Copies through tiles in local memory if the two are adjacent along different dimensions."""
    if target.numel() < _TILED_FROM or target.shape != source.shape or 0 in target.stride():
        return False
    sizes, to, start = merged_dims(target, source)
    if to[-1] != 1 or start[-1] <= 1 or 1 not in start or layout.may_overlap(target, source):
        return False
    across = start.index(1)
    columns, rows = sizes[-1], sizes[across]
    group = current().limits.group
    if min(rows, columns) < _TILE // 2 or group < _TILE or len(sizes) > MAX_RANK:
        return False
    batch = [d for d in range(len(sizes) - 1) if d != across]
    tiles = target.numel() // (rows * columns) * -(-rows // _TILE) * -(-columns // _TILE)
    program("kernels/transpose.cl", T=bits_dtype(target.dtype), TILE=_TILE, GROUP=group).launch(
        "transpose",
        tiles,
        group,
        *(target, source, rows, columns, to[across], start[-1], len(batch)),
        *([each[d] for d in batch] for each in (sizes, to, start)),
        effort=effort_of(group, 2 * _TILE * _TILE // group),
    )
    return True
