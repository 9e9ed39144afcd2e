"""Single kernels, each large enough to fill a GPU."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.opencl.timing import steady

aten = torch.ops.aten
Case = tuple[str, str, Callable[[], Any]]  # the name, the kind of its target, and the call
_SAMPLE = 1 << 16


def _cases(device: torch.device, small: bool) -> Iterator[Case]:
    torch.manual_seed(0)
    noise = torch.randn(1_000_003)  # of prime length, so that no two rows are alike

    def random(*shape: int) -> Tensor:
        count = math.prod(shape)
        repeated = noise.roll(int(torch.randint(len(noise), ()))).to(device)
        return repeated.expand(count // len(noise) + 1, -1).flatten()[:count].view(shape)

    scale = 8 if small else 1
    rows, width = 16384 // scale, 4096 // scale
    x, y, row = random(rows, width), random(rows, width), random(width)
    size = f"{rows}×{width}"
    yield f"add {size}", "memory", lambda: x + y
    yield f"add a row {size}", "memory", lambda: x + row
    yield f"gelu {size}", "memory", lambda: F.gelu(x)
    yield f"gelu backward {size}", "memory", lambda: aten.gelu_backward(y, x)
    yield f"softmax {size}", "memory", lambda: x.softmax(1)
    yield f"log_softmax {size}", "memory", lambda: x.log_softmax(1)
    yield (
        f"softmax backward {size}",
        "memory",
        lambda: aten._softmax_backward_data(y, x, 1, x.dtype),
    )
    yield f"layer_norm {size}", "memory", lambda: F.layer_norm(x, [width], row, row)
    moments = aten.native_layer_norm(x, [width], row, row, 1e-5)[1:]
    layer = (y, x, [width], *moments, row, row, [True] * 3)
    yield f"layer_norm backward {size}", "memory", lambda: aten.native_layer_norm_backward(*layer)
    yield f"sum of rows {size}", "", lambda: x.sum(1)
    yield f"sum of columns {size}", "", lambda: x.sum(0)
    yield f"transposed copy {size}", "", lambda: x.T.contiguous()

    batch, side = 64 // scale, 112 // scale
    image, channel = random(batch, 64, side, side), random(64)
    size = "×".join(map(str, image.shape))
    affine = (channel, channel)
    yield f"batch_norm {size}", "memory", lambda: F.batch_norm(image, None, None, *affine, True)
    yield f"group_norm {size}", "memory", lambda: F.group_norm(image, 8, *affine)
    yield f"max_pool2d {size}", "", lambda: F.max_pool2d(image, 3, 2, 1)
    weight = random(64, 64, 3, 3)
    for stride in (1, 2):
        name, geometry = (
            f"conv 3×3, stride {stride}",
            ([stride] * 2, [1, 1], [1, 1], False, [0, 0], 1),
        )
        forward = (image, weight, None, *geometry)
        backward = (random(*aten.convolution(*forward).shape), *forward, [True, True, False])
        yield f"{name}, {size}", "", lambda args=forward: aten.convolution(*args)
        yield f"{name}, backward", "", lambda args=backward: aten.convolution_backward(*args)[:2]
    single = random(64, 1, 3, 3)
    yield f"conv 3×3, depthwise, {size}", "", lambda: F.conv2d(image, single, None, 1, 1, 1, 64)

    a, b = random(width, width), random(width, width)
    yield f"mm {width}³", "product", lambda: a @ b
    yield f"mm {width}³, b transposed", "product", lambda: a @ b.T
    yield f"mm 128×{width}×{width}", "", lambda: a[:128] @ b
    yield f"mv {rows}×{width}", "", lambda: x @ row
    heads = [random(16 // scale, 12, 512 // scale, 64) for _ in range(3)]
    size = "×".join(map(str, heads[0].shape))
    attend = F.scaled_dot_product_attention
    yield f"causal attention {size}", "", lambda: attend(*heads, is_causal=True)
    if device.type == "opencl":
        yield from _clblast(f"mm {width}³", a, b)
    yield from _in_bfloat16(lambda *shape: random(*shape).bfloat16(), scale)


def _in_bfloat16(random: Callable[..., Tensor], scale: int) -> Iterator[Case]:
    """The square product, and layers of ViT-B, a U-Net and ResNet-50, which matrix units serve."""
    width = 4096 // scale
    a, b = random(width, width), random(width, width)
    yield f"bfloat16 mm {width}³", "bfloat16 product", lambda: a @ b
    yield f"bfloat16 mm {width}³, b transposed", "bfloat16 product", lambda: a @ b.T
    rows = 6304 // scale
    x, weight, grad = random(rows, 768), random(3072, 768), random(rows, 3072)
    yield f"bfloat16 linear {rows}×768→3072", "bfloat16", lambda: x @ weight.T
    yield "bfloat16 linear, backward", "bfloat16", lambda: (grad @ weight, grad.T @ x)

    for taps, inputs, outputs, side in ((3, 128, 128, 64), (1, 64, 256, 56)):
        image = random(64 // scale, inputs, side // scale, side // scale)
        geometry = ([1, 1], [taps // 2] * 2, [1, 1], False, [0, 0], 1)
        forward = (image, random(outputs, inputs, taps, taps), None, *geometry)
        backward = (random(len(image), outputs, *image.shape[2:]), *forward, [True, True, False])
        name, size = f"bfloat16 conv {taps}×{taps}", "×".join(map(str, image.shape))
        yield f"{name}, {size}→{outputs}", "bfloat16", partial(aten.convolution, *forward)
        yield f"{name}, backward", "bfloat16", lambda x=backward: aten.convolution_backward(*x)[:2]

    *heads, seed = (random(32 // scale, 12, 512 // scale, 64) for _ in range(4))
    attend = partial(F.scaled_dot_product_attention, is_causal=True)
    name, size = "bfloat16 causal attention", "×".join(map(str, seed.shape))
    yield f"{name} {size}", "bfloat16", partial(attend, *heads)
    leaves = [x.detach().requires_grad_() for x in heads]
    gradients = partial(torch.autograd.grad, attend(*leaves), leaves, seed, retain_graph=True)
    yield f"{name}, backward", "bfloat16", gradients


def _clblast(name: str, a: Tensor, b: Tensor) -> Iterator[Case]:
    from opshim.impls.opencl.products import clblast, matrices

    out = torch.empty_like(a)
    work = matrices.describe(a, b, out)
    if clblast.library() is not None:
        yield f"{name} (CLBlast)", "", lambda: clblast.run(work) or out


def measure(device: torch.device, small: bool) -> dict[str, dict[str, Any]]:
    figures = {}
    for name, kind, call in _cases(device, small):
        result = call()
        flat = [x.flatten() for x in (result if isinstance(result, tuple) else [result])]
        values = [x[:: len(x) // _SAMPLE | 1].cpu() for x in flat]
        del result, flat
        figures[name] = {"kind": kind, "values": values, **steady(call, device, 0.05)._asdict()}
    return figures
