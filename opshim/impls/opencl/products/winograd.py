"""3x3 convolutions of stride 1 and their gradients, by Winograd's method (winograd.cl)."""

import os
import struct
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from opshim.impls.opencl.products.contraction import ceil_div
from opshim.impls.opencl.products.matrices import multiply
from opshim.impls.opencl.products.schedules import scratch_elements
from opshim.impls.opencl.products.windows import Window
from opshim.impls.opencl.runtime.api import aligned, empty, limits, program

_SHAPE = struct.Struct("12i")
_SOURCE = "products/winograd.cl"
_POINTS = 36
# With fewer channels or tiles, the transforms cost more than the multiplications they save.
_FEWEST_CHANNELS = 32
_FEWEST_TILES = 64


def suits(image: Sequence[int], weight: Sequence[int], dtype: torch.dtype, window: Window) -> bool:
    if len(image) != 4 or tuple(weight[2:]) != (3, 3) or dtype is not torch.float32:
        return False
    tiles = ceil_div(image[2] + 2, 4) * ceil_div(image[3] + 2, 4)
    return (
        {*window.stride, *window.dilation, window.groups} == {1}
        and min(weight[:2]) >= _FEWEST_CHANNELS
        and min(image[2:]) >= 4
        and image[0] * tiles >= _FEWEST_TILES
        and _POINTS * tiles * sum(weight[:2]) <= 4 * scratch_elements(limits())
        and max(window.padding) <= 2
        and not limits().is_cpu
        and os.environ.get("OPSHIM_OPENCL_WINOGRAD") != "0"
    )


def forward(
    image: Tensor, weight: Tensor, bias: Tensor | None, window: Window, size: Sequence[int]
) -> Tensor:
    return _convolve(image, weight, bias, window.padding, size, turned=False)


def backward_image(
    grad: Tensor, weight: Tensor, bias: Tensor | None, window: Window, size: Sequence[int]
) -> Tensor:
    return _convolve(grad, weight, bias, [2 - p for p in window.padding], size, turned=True)


def backward_weight(image: Tensor, grad: Tensor, window: Window, size: Sequence[int]) -> Tensor:
    sums = None
    for images, grads in _chunks(image, grad):
        shape, pitch = _shape(images, grads, window.padding)
        left = _tiles("gradient_tiles", grads, shape, pitch)
        right = _tiles("image_tiles", images, shape, pitch)
        sums = multiply(left, right.transpose(1, 2), sums)
        del left, right
    out = empty((grad.shape[1], image.shape[1], *size), torch.float32)
    shape, _ = _shape(image, grad, window.padding)
    program(_SOURCE).each(
        "filter_of_tiles", out.shape[0] * out.shape[1], sums, image, grad, out, shape
    )
    return out


def _convolve(
    image: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: Sequence[int],
    size: Sequence[int],
    turned: bool,
) -> Tensor:
    built, count = program(_SOURCE), weight.shape[0] * weight.shape[1]
    filters = empty((_POINTS, *weight.shape[:2]), torch.float32)
    built.each("filter_tiles", count, weight, filters, count, turned)
    if turned:
        filters = filters.transpose(1, 2)
    channels = filters.shape[1]
    out = empty((image.shape[0], channels, *size), torch.float32)
    for images, outs in _chunks(image, out):
        shape, pitch = _shape(images, outs, padding)
        sums = multiply(filters, _tiles("image_tiles", images, shape, pitch))
        vectors = size[1] % 4 == 0 and aligned(outs)
        arguments = (sums, images, weight, bias, outs, shape, turned, vectors)
        built.each("output_of_tiles", channels * pitch, *arguments)
        del sums, arguments
    return out


def _tiles(kernel: str, x: Tensor, shape: bytes, pitch: int) -> Tensor:
    tiles = empty((_POINTS, x.shape[1], pitch), torch.float32)
    program(_SOURCE).each(kernel, x.shape[1] * pitch, x, tiles, shape)
    return tiles


def _chunks(image: Tensor, out: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    tiles = ceil_div(out.shape[2], 4) * ceil_div(out.shape[3], 4)
    each = _POINTS * tiles * (image.shape[1] + out.shape[1])
    pieces = ceil_div(len(image), max(scratch_elements(limits()) // each, 1))
    return zip(image.chunk(pieces), out.chunk(pieces), strict=True)


def _shape(image: Tensor, out: Tensor, padding: Sequence[int]) -> tuple[bytes, int]:
    """winograd.cl's Shape, and its pitch."""
    samples, inputs, height, width = image.shape
    tiles = ceil_div(out.shape[2], 4), ceil_div(out.shape[3], 4)
    pitch = ceil_div(samples * tiles[0] * tiles[1], 4) * 4
    sizes = (samples, inputs, out.shape[1], height, width, *out.shape[2:])
    return _SHAPE.pack(*sizes, *padding, *tiles, pitch), pitch
