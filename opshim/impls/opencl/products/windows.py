"""A convolution and its two gradients, as contractions over sliding windows (window.cl).

Tensors here are contiguous, with two or three spatial dimensions.
"""

import itertools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from opshim.impls.opencl.products import tuning
from opshim.impls.opencl.products.contraction import Access, Contraction, ceil_div
from opshim.impls.opencl.runtime.api import aligned, empty, limits

_MOST_PHASES = 4


class Window(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int


def forward(
    image: Tensor, weight: Tensor, bias: Tensor | None, window: Window, size: Sequence[int]
) -> Tensor:
    """The convolution, of this spatial size."""
    out = empty((image.shape[0], weight.shape[0], *size), image.dtype)
    _slide(image, weight, bias, out, window)
    return out


def backward_image(
    grad: Tensor, weight: Tensor, bias: Tensor | None, window: Window, size: Sequence[int]
) -> Tensor:
    """The transposed convolution, of this spatial size.

    Pixels that lie a whole stride apart meet the same taps. Each such phase is therefore an
    ordinary convolution with a part of the filter, and no product is spent on inserted zeros.
    """
    groups, rank = window.groups, len(size)
    alike = all(taps % s == 0 for taps, s in zip(weight.shape[2:], window.stride, strict=True))
    if alike and set(window.dilation) == {1} and math.prod(window.stride) > _MOST_PHASES:
        return _phases_as_channels(grad, weight, bias, window, size)
    out = empty((grad.shape[0], weight.shape[1] * groups, *size), grad.dtype)
    axes = zip(size, weight.shape[2:], *window[:3], strict=True)
    phases = list(itertools.product(*(_phases(*axis) for axis in axes)))
    if len(phases) < math.prod(map(min, size, window.stride)):  # some pixels meet no tap
        out = out.zero_() if bias is None else out.copy_(bias.view(-1, *(1,) * rank))
    swapped = weight.unflatten(0, (groups, -1)).transpose(1, 2)
    for phase in phases:
        pixels, taps, padding, dilation = zip(*phase, strict=True)
        part = swapped[(..., *taps)].contiguous().flatten(0, 1)
        plain = Window((1,) * rank, padding, dilation, groups)
        _slide(grad, part, bias, out[(..., *pixels)], plain)
    return out


def _phases_as_channels(
    grad: Tensor, weight: Tensor, bias: Tensor | None, window: Window, size: Sequence[int]
) -> Tensor:
    """Phases of equally many taps, as channels of one convolution that are then interleaved."""
    stride, groups, rank = window.stride, window.groups, len(size)
    taps = [n // s for n, s in zip(weight.shape[2:], stride, strict=True)]
    split = weight.view(
        groups, -1, weight.shape[1], *itertools.chain(*zip(taps, stride, strict=True))
    )
    phases, steps = range(4, split.dim(), 2), range(3, split.dim(), 2)
    filters = split.permute(0, 2, *phases, 1, *steps).contiguous().view(-1, split.shape[1], *taps)
    if bias is not None:
        bias = bias.unsqueeze(1).expand(-1, math.prod(stride)).contiguous()
    skipped, cropped = zip(*map(divmod, window.padding, stride), strict=True)
    cells = [ceil_div(c + n, s) for c, n, s in zip(cropped, size, stride, strict=True)]
    backwards = Window((1,) * rank, [-n for n in skipped], (-1,) * rank, groups)
    out = forward(grad, filters, bias, backwards, cells).view(len(grad), -1, *stride, *cells)
    order = itertools.chain(*((2 + rank + d, 2 + d) for d in range(rank)))
    whole = [n * s for n, s in zip(cells, stride, strict=True)]
    out = out.permute(0, 1, *order).reshape(*out.shape[:2], *whole)
    for dim, (start, length) in enumerate(zip(cropped, size, strict=True), 2):
        out = out.narrow(dim, start, length)
    return out.contiguous()


def _phases(
    size: int, taps: int, stride: int, padding: int, dilation: int
) -> list[tuple[slice, slice, int, int]]:
    """Along one dimension, each phase's pixels and taps, and its padding and dilation."""
    common = math.gcd(stride, dilation)
    phases = []
    for tap in range(min(taps, stride // common)):
        start, pixel = divmod(tap * dilation - padding, stride)
        if pixel < size:
            every_tap = slice(tap, None, stride // common)
            phases.append((slice(pixel, None, stride), every_tap, start, -dilation // common))
    return phases


def backward_weight(image: Tensor, grad: Tensor, window: Window, size: Sequence[int]) -> Tensor:
    """The gradient of a weight of this spatial size."""
    out = empty((grad.shape[1], image.shape[1] // window.groups, *size), image.dtype)
    pixels, taps = _axes(image, out, grad, window)
    channels, area = out.shape[0] // window.groups, math.prod(grad.shape[2:])
    columns = math.prod(out.shape[1:])
    work = Contraction(
        operands="window.cl",
        defines=(("RANK", len(size)), ("A_FLAT", False)),
        geometry=_geometry(taps, pixels, image, area, columns, channels, window.groups),
        a=grad,
        b=image,
        c=out,
        bias=None,
        m=channels,
        n=columns,
        k=grad.shape[0] * area,
        batches=window.groups,
        a_access=Access(True, 4 if area % 4 == 0 and aligned(grad) else 1),
        b_access=Access(True, 1),
        c_width=4 if columns % 4 == 0 else 1,
    )
    tuning.run(work)
    return out


def _slide(image: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, window: Window) -> None:
    """Convolves into `out`, which may be strided."""
    pixels, taps = _axes(image, weight, out, window)
    channels, area = out.shape[1] // window.groups, math.prod(out.shape[2:])
    steps = math.prod(weight.shape[1:])
    work = Contraction(
        operands="window.cl",
        # A CPU gains nothing from a second program.
        defines=(("RANK", image.dim() - 2), ("A_FLAT", not limits().is_cpu)),
        geometry=_geometry(pixels, taps, image, steps, out.stride(1), channels, window.groups),
        a=weight,
        b=image,
        c=out,
        bias=bias,
        m=channels,
        n=out.shape[0] * area,
        k=steps,
        batches=window.groups,
        a_access=Access(True, 4 if steps % 4 == 0 and aligned(weight) else 1),
        b_access=Access(False, 1),
        c_width=4 if area % 4 == 0 and out.is_contiguous() and aligned(out) else 1,
    )
    tuning.run(work)


def _axes(image: Tensor, weight: Tensor, out: Tensor, window: Window) -> tuple[bytes, bytes]:
    """The axis of pixels and the axis of taps."""
    sample, channel = math.prod(image.shape[1:]), math.prod(image.shape[2:])
    starts = [-padding for padding in window.padding]
    return (
        _axis(sample, out.stride(0), out, window.stride, starts),
        _axis(channel, math.prod(weight.shape[2:]), weight, window.dilation, [0] * len(starts)),
    )


def _axis(
    image_outer: int, other_outer: int, other: Tensor, scale: Sequence[int], start: Sequence[int]
) -> bytes:
    extents = other.shape[2:]
    shifts = [(extent - 1).bit_length() for extent in extents]
    magics = [(((1 << s) - e) << 32) // e + 1 for e, s in zip(extents, shifts, strict=True)]
    return _words(
        image_outer, other_outer, *extents, *magics, *shifts, *scale, *start, *other.stride()[2:]
    )


def _geometry(
    kept: bytes, summed: bytes, image: Tensor, a_row: int, c_row: int, channels: int, groups: int
) -> bytes:
    sizes = image.shape[2:]
    strides = [math.prod(sizes[d + 1 :]) for d in range(len(sizes))]
    group = math.prod(image.shape[1:]) // groups
    rows = _words(a_row, c_row, a_row * channels, group, c_row * channels, channels)
    return kept + summed + _words(*sizes, *strides) + rows


def _words(*numbers: int) -> bytes:
    """As 32-bit integers, signed or not."""
    return struct.pack(f"{len(numbers)}I", *(number & 0xFFFFFFFF for number in numbers))
