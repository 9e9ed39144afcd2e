"""Runs one loop at the points of another, given an operand that both address in their own ways."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opshim.impls.opencl.fusion.steps import Access, Step
from opshim.impls.opencl.runtime.memory import MAX_RANK


@dataclass
class _Axis:
    """Neighbouring dimensions of the guest that every operand lets merge, named by the first."""

    dim: int
    size: int
    stride: int  # that of the shared operand
    start: int = 0
    reach: int = 0


class _Piece(NamedTuple):
    """A part of one of the host's dimensions that moves along a single axis of the guest."""

    dim: int
    size: int
    within: int  # how many of the dimension's points lie between two of the piece's
    axis: int | None
    step: int


def align(guest: Step, own: Access, host: Step, theirs: Access) -> tuple[Step, Step] | None:
    """Both loops over one index space: the host's, with dimensions split where that is needed.

    At each point the guest's `own` is then the element that the host's `theirs` is. None if no
    strides can say that, as when the host also touches elements that the guest does not.
    """
    axes = _axes(guest, own)
    if axes is None or own.dtype.itemsize != theirs.dtype.itemsize:
        return None
    rest = theirs.offset - own.offset
    for axis in reversed(axes):
        axis.start, rest = divmod(rest, axis.stride)
        axis.reach = axis.start
    pieces: list[_Piece] = []
    for dim, size in enumerate(host.shape):
        found = _pieces(axes, dim, size, theirs.strides[dim])
        if found is None:
            return None
        pieces += found
    # An index that ran past its axis would carry into the next, which is not linear.
    if rest or len(pieces) > MAX_RANK or any(a.start < 0 or a.reach >= a.size for a in axes):
        return None

    def as_guest(access: Access) -> Access:
        offset = access.offset + sum(axis.start * access.strides[axis.dim] for axis in axes)
        strides = (0 if p.axis is None else p.step * access.strides[p.axis] for p in pieces)
        return access._replace(offset=offset, strides=tuple(strides))

    def as_host(access: Access) -> Access:
        return access._replace(strides=tuple(p.within * access.strides[p.dim] for p in pieces))

    shape = tuple(piece.size for piece in pieces)
    reduced = host.fold.dims if host.fold else ()
    dims = tuple(d for d, piece in enumerate(pieces) if piece.dim in reduced)
    return guest.moved(shape, as_guest), host.moved(shape, as_host, dims)


def _axes(guest: Step, own: Access) -> list[_Axis] | None:
    """Innermost first. None if two points share an element of `own`."""
    accesses = guest.accesses()
    axes: list[_Axis] = []
    for stride, dim, size in sorted(zip(own.strides, itertools.count(), guest.shape, strict=False)):
        if size == 1:
            continue
        last = axes[-1] if axes else None
        if stride < (last.size * last.stride if last else 1):
            return None
        if last and all(a.strides[dim] == a.strides[last.dim] * last.size for a in accesses):
            last.size *= size
        else:
            axes.append(_Axis(dim, size, stride))
    return axes


def _pieces(axes: list[_Axis], dim: int, size: int, stride: int) -> list[_Piece] | None:
    """Outermost first. It adds to each axis how far the pieces move along it."""
    if size > 1 and not stride:
        return [_Piece(dim, size, 1, None, 0)]
    pieces: list[_Piece] = []
    within = 1
    while size > 1:
        axis = next((each for each in reversed(axes) if each.stride <= stride), None)
        if axis is None or stride % axis.stride or stride >= axis.size * axis.stride:
            return None
        step = stride // axis.stride
        fits = size if (size - 1) * step < axis.size else axis.size // step
        if fits != size and (axis.size % step or size % fits):
            return None
        pieces.insert(0, _Piece(dim, fits, within, axis.dim, step))
        axis.reach += (fits - 1) * step
        size, stride, within = size // fits, stride * fits, within * fits
    return pieces


def distinct_points(shape: Sequence[int], access: Access) -> int:
    """How many elements it touches, if only broadcasting makes it touch one twice. Otherwise 0."""
    count, reach = 1, 0
    for stride, size in sorted(zip(access.strides, shape, strict=True)):
        if stride:
            if stride <= reach:
                return 0
            count, reach = count * size, reach + stride * (size - 1)
    return count
