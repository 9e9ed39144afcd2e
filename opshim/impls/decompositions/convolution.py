"""3-D convolution as a sum of 2-D ones, and a transposed one as the gradient that it is."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opshim.impls.decompositions.common import aten, floating, need
from opshim.impls.decompositions.registry import decomposes
from opshim.impls.shapes import along, per_dim


class _Depth:
    """A convolution's settings along the depth, and the rest of them as a 2-D one takes them.

    Of the input and the result, the `fine` one is that over which the kernel strides.
    """

    def __init__(self, x: Tensor, weight: Tensor, settings: Sequence[Any]) -> None:
        need(x.dim() == weight.dim() == 5 and x.numel() and weight.numel(), "three dimensions")
        *lists, self.transposed, extra, groups = settings
        stride, pad, gap, extra = (per_dim(each, 3) for each in (*lists, extra))
        self.plane = (stride[1:], pad[1:], gap[1:], self.transposed, extra[1:], groups)
        self.stride, self.pad, self.gap = stride[0], pad[0], gap[0]
        need(min(self.stride, self.gap) > 0 and min(self.pad, extra[0]) >= 0, "a valid window")
        reach = self.gap * (weight.shape[2] - 1) + 1
        if self.transposed:
            need(extra[0] < max(self.stride, self.gap), "less output padding than stride")
            self.coarse = x.shape[2]
            self.fine = (self.coarse - 1) * self.stride + reach - 2 * self.pad + extra[0]
        else:
            self.fine = x.shape[2]
            self.coarse = (self.fine + 2 * self.pad - reach) // self.stride + 1
        need(min(self.fine, self.coarse) > 0, "room for the kernel")

    def under(self, padded: Tensor, k: int) -> Tensor:
        """The planes of a padded fine tensor that plane `k` of the kernel meets."""
        return padded[:, :, k * self.gap :: self.stride][:, :, : self.coarse]

    def padded(self, fine: Tensor) -> Tensor:
        return aten.constant_pad_nd(fine, [0, 0, 0, 0, self.pad, self.pad])

    def overlaid(self, parts: list[Tensor]) -> Tensor:
        """The fine tensor that sums what each plane of the kernel sends to it."""
        shape = parts[0].shape
        total = parts[0].new_zeros(*shape[:2], self.fine + 2 * self.pad, *shape[3:])
        for k, part in enumerate(parts):
            self.under(total, k).add_(part)
        return total.narrow(2, self.pad, self.fine)


def _as_images(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1).contiguous()


def _as_volumes(images: Tensor, batch: int) -> Tensor:
    return images.unflatten(0, (batch, -1)).transpose(1, 2)


@decomposes("convolution_overrideable", "convolution")
@floating
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    depth = _Depth(x, weight, settings)

    # Called by name, as the router does not decompose an op inside its own decomposition.
    in_2d: Any = transposed_convolution if depth.transposed else aten.convolution

    def convolve(planes: Tensor, kernel: Tensor) -> Tensor:
        images = in_2d(_as_images(planes), kernel.contiguous(), None, *depth.plane)
        return _as_volumes(images, len(x))

    kernels = weight.unbind(2)
    if depth.transposed:
        total = depth.overlaid([convolve(x, kernel) for kernel in kernels])
    else:
        padded = depth.padded(x)
        total = convolve(depth.under(padded, 0), kernels[0])
        for k in range(1, len(kernels)):
            total = total + convolve(depth.under(padded, k), kernels[k])
    need(bias is None or bias.shape == total.shape[1:2], "a bias for each channel")
    return total if bias is None else total + along(bias, 1, 5)


@decomposes("convolution_backward_overrideable")
@floating
def convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Any, ...]:
    *settings, (wants_input, wants_weight, wants_bias) = rest
    depth = _Depth(x, weight, settings)
    padded = depth.padded(grad if depth.transposed else x)
    coarse = _as_images(x if depth.transposed else grad)
    to_input, to_weight = [], []
    for k, kernel in enumerate(weight.unbind(2)):
        fine = _as_images(depth.under(padded, k))
        in_2d = *depth.plane, [wants_input, wants_weight, False]
        if depth.transposed:
            found = transposed_backward(fine, coarse, kernel, *in_2d)
        else:
            found = aten.convolution_backward(coarse, fine, kernel.contiguous(), None, *in_2d)
        to_input.append(_as_volumes(found[0], len(x)) if wants_input else found[0])
        to_weight.append(found[1])
    gathered = sum if depth.transposed else depth.overlaid
    return (
        gathered(to_input) if wants_input else None,
        aten.stack(to_weight, 2) if wants_weight else None,
        grad.sum((0, 2, 3, 4)) if wants_bias else None,
    )


@decomposes("convolution_overrideable")
@floating
def transposed_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    *lists, transposed, extra, groups = rest
    need(transposed and x.dim() == weight.dim() == 4 and x.numel(), "a transposed 2-D convolution")
    stride, pad, gap, extra = (per_dim(each, 2) for each in (*lists, extra))
    sizes = [
        (x.shape[2 + d] - 1) * stride[d] + gap[d] * (weight.shape[2 + d] - 1) + 1 for d in (0, 1)
    ]
    fine = x.new_zeros(len(x), weight.shape[1] * groups, *sizes)
    settings = stride, [0, 0], gap, False, [0, 0], groups, [True, False, False]
    whole = aten.convolution_backward(x.contiguous(), fine, weight.contiguous(), None, *settings)[0]
    total = aten.constant_pad_nd(whole, _cropping(pad, extra))
    return total if bias is None else total + along(bias, 1, 4)


def _cropping(pad: Sequence[int], extra: Sequence[int]) -> list[int]:
    return [-pad[1], extra[1] - pad[1], -pad[0], extra[0] - pad[0]]


@decomposes("convolution_backward_overrideable")
@floating
def transposed_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Any, ...]:
    *lists, transposed, extra, groups, (wants_input, wants_weight, wants_bias) = rest
    need(transposed and x.dim() == weight.dim() == 4 and x.numel(), "a transposed 2-D convolution")
    stride, pad, gap, extra = (per_dim(each, 2) for each in (*lists, extra))
    whole = aten.constant_pad_nd(grad, [-amount for amount in _cropping(pad, extra)]).contiguous()
    x, weight = x.contiguous(), weight.contiguous()
    settings = stride, [0, 0], gap, False, [0, 0], groups
    mask = [False, True, False]
    return (
        aten.convolution(whole, weight, None, *settings) if wants_input else None,
        aten.convolution_backward(x, whole, weight, None, *settings, mask)[1]
        if wants_weight
        else None,
        grad.sum((0, 2, 3)) if wants_bias else None,
    )


@decomposes("convolution_backward")
def convolution_backward_with_bias_sizes(*args: Any) -> tuple[Any, ...]:
    return convolution_backward(*args[:3], *args[4:])
