"""torchvision's `deform_conv2d`: the sampled windows as columns, and matrix products with them."""

from typing import Any

import torch
from torch import Tensor

from opshim.impls.opencl.codegen.loops import each
from opshim.impls.opencl.codegen.operands import Argument, coordinate, source, write
from opshim.impls.opencl.kernels._checks import accumulator, expect, expect_floats
from opshim.impls.opencl.kernels._gather import Lines, scatter
from opshim.impls.opencl.kernels.libraries import library_kernel
from opshim.impls.opencl.runtime.api import empty, zeros

# The four pixels around a sample are its corners. One outside the image has the place -1.
_SAMPLE = """
    const C y = row * row_step - row_padding + tap / taps_across * row_dilation + down;
    const C x = column * column_step - column_padding + tap % taps_across * column_dilation + over;
    const bool outside = y < -1 || y >= height || x < -1 || x >= width;
    const int top = outside ? -2 : clamp(convert_int_sat(floor(y)), -1, height);
    const int left = outside ? -2 : clamp(convert_int_sat(floor(x)), -1, width);
    const C v = outside ? 0 : y - top, u = outside ? 0 : x - left;
"""
_CORNERS = """
#define PLACE(i, j) (top + (i) >= 0 && top + (i) < height && left + (j) >= 0 \\
    && left + (j) < width ? (top + (i)) * width + left + (j) : -1)
#define PIXEL(i, j) (PLACE(i, j) < 0 ? 0 : image_get(plane + PLACE(i, j)))
#define MIX(a, b, share) ((1 - (share)) * (a) + (share) * (b))
#define VALUE MIX(MIX(PIXEL(0, 0), PIXEL(0, 1), u), MIX(PIXEL(1, 0), PIXEL(1, 1), u), v)
"""


class _Windows:
    """One call's samples, over (image, offset group, channel, tap, row, column)."""

    def __init__(
        self, x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: Any
    ) -> None:
        *geometry, self.groups, shifts, self.masked = settings
        steps, paddings, dilations = geometry[:2], geometry[2:4], geometry[4:]
        for tensor in (x, weight, offset, mask, bias):
            expect_floats(tensor)
        expect(x.dim() == weight.dim() == 4 and weight.numel(), "images and a 4-D weight")
        expect(min(*steps, *dilations, self.groups, shifts) > 0 <= min(paddings), "valid settings")
        (images, channels, height, width), taps = x.shape, weight.shape[2] * weight.shape[3]
        axes = zip(x.shape[2:], weight.shape[2:], steps, paddings, dilations, strict=True)
        self.size = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]
        expect(min(self.size) > 0, "an image as large as the window")
        expect(channels == weight.shape[1] * self.groups, "a weight for each channel")
        expect(len(weight) % self.groups == channels % shifts == 0, "whole groups")
        expect(offset.shape == (images, shifts * taps * 2, *self.size), "offsets for each tap")
        expect(not self.masked or mask.shape == (images, shifts * taps, *self.size), "a full mask")
        expect(bias.shape == (len(weight),), "a bias for each filter")
        self.compute = accumulator(x.dtype)
        self.shape = (images, shifts, channels // shifts, taps, *self.size)
        self.points = (images, shifts, 1, taps, *self.size)
        self.filters = weight.to(self.compute).reshape(self.groups, len(weight) // self.groups, -1)
        self.area = height * width
        down, over = self.pairs(offset)
        planes = [channels * self.area, channels // shifts * self.area, self.area, 0, 0, 0]
        self._arguments: dict[str, Argument] = {
            "image": source(x.contiguous(), planes),
            "down": down,
            "over": over,
            "mask": mask.reshape(self.points) if self.masked else 1.0,
            "tap": coordinate(3, 6),
            "row": coordinate(4, 6),
            "column": coordinate(5, 6),
            "taps_across": weight.shape[3],
            "height": height,
            "width": width,
        }
        for name, pair in (("step", steps), ("padding", paddings), ("dilation", dilations)):
            self._arguments |= {f"row_{name}": pair[0], f"column_{name}": pair[1]}

    def pairs(self, offset: Tensor) -> tuple[Tensor, ...]:
        return offset.reshape(*self.points[:4], 2, *self.size).unbind(4)

    def run(self, shape: tuple[int, ...], body: str, steps: int = 1, **arguments: Argument) -> None:
        more = arguments | self._arguments
        each(
            shape,
            _SAMPLE + body,
            compute=self.compute,
            helpers=_CORNERS,
            vectorize=False,
            steps=steps,
            more=more,
        )

    def columns(self) -> Tensor:
        """For each image and group, a matrix with a window in each column."""
        out = empty(self.shape, self.compute)
        self.run(self.shape, "out = mask * VALUE;", out=write(out), plane=0)
        return out.view(len(out), self.groups, self.filters.shape[2], self.size[0] * self.size[1])


@library_kernel("torchvision::deform_conv2d")
def deform_conv2d(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: Any
) -> Tensor:
    windows = _Windows(x, weight, offset, mask, bias, *settings)
    out = (windows.filters @ windows.columns()).reshape(len(x), len(weight), *windows.size)
    return (out + bias.view(-1, 1, 1)).to(x.dtype)


def _image_gradient(windows: _Windows, of_columns: Tensor) -> Tensor:
    """With the channels last, so that neighbouring work-items share their keys."""
    images, shifts, channels, *samples = windows.shape
    totals = zeros((images, shifts, windows.area, channels), windows.compute)
    places, shares = empty(windows.points, torch.int32), empty(windows.points, windows.compute)
    values = empty((images, shifts, *samples, channels), windows.compute)
    for i, j in ((0, 0), (0, 1), (1, 0), (1, 1)):
        body = "place = PLACE(i, j); share = mask * (i ? v : 1 - v) * (j ? u : 1 - u);"
        windows.run(windows.points, body, place=write(places), share=write(shares), i=i, j=j)
        torch.mul(of_columns, shares, out=values.movedim(-1, 2))
        keys = places.flatten(2).unsqueeze(3)
        scatter("deform_conv2d", Lines.along(totals, 2), 2, keys, values.flatten(2, 4), "sum", -1)
    return totals.mT


@library_kernel("torchvision::_deform_conv2d_backward")
def deform_conv2d_backward(
    grad: Tensor, x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    windows = _Windows(x, weight, offset, mask, bias, *rest)
    expect(grad.shape == (len(x), len(weight), *windows.size), "a gradient of the output's shape")
    grad = grad.to(windows.compute)
    grouped = grad.flatten(2).unflatten(1, (windows.groups, -1))
    of_weight = (grouped @ windows.columns().mT).sum(0)
    of_columns = (windows.filters.mT @ grouped).contiguous().view(windows.shape)
    of_offset, of_mask = empty(offset.shape, offset.dtype), empty(windows.points, mask.dtype)
    of_down, of_over = windows.pairs(of_offset)
    windows.run(
        windows.points,
        """for (int c = 0; c < channels; c++) {
            const int plane = c * height * width;
            const C g = grad_get(c * channel_stride);
            of_mask += g * VALUE;
            of_down += g * mask * MIX(PIXEL(1, 0) - PIXEL(0, 0), PIXEL(1, 1) - PIXEL(0, 1), u);
            of_over += g * mask * MIX(PIXEL(0, 1) - PIXEL(0, 0), PIXEL(1, 1) - PIXEL(1, 0), v);
        }""",
        steps=5 * windows.shape[2],
        of_mask=write(of_mask),
        of_down=write(of_down),
        of_over=write(of_over),
        grad=source(of_columns, of_columns.stride()),
        channels=windows.shape[2],
        channel_stride=of_columns.stride(2),
    )
    return (
        _image_gradient(windows, of_columns).contiguous().view(x.shape).to(x.dtype),
        of_weight.reshape(weight.shape).to(weight.dtype),
        of_offset,
        of_mask.view(mask.shape) if windows.masked else zeros(mask.shape, mask.dtype),
        grad.sum((0, 2, 3)).to(bias.dtype),
    )
