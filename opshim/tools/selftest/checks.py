"""A call for each kind of kernel, compared with the CPU's results and gradients."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from opshim.compare.closeness import Labelled, difference

Maker = Callable[[], Tensor]


def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Maker:
    return lambda: torch.randn(shape).to(dtype)


def below(limit: int, *shape: int, low: int = 0, dtype: torch.dtype = torch.int64) -> Maker:
    return lambda: torch.randint(low, limit, shape).to(dtype)


def _outcome(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    device: torch.device | str,
    grad: bool,
    double: bool = False,
) -> Labelled:
    inputs = [x.double() if double and x.is_floating_point() else x for x in inputs]
    inputs = [
        x.to(device, copy=True).requires_grad_(grad and x.is_floating_point()) for x in inputs
    ]
    results = function(*inputs)
    results = [results] if isinstance(results, Tensor) else list(results)
    if outputs := [y for y in results if y.requires_grad]:
        generator = torch.Generator().manual_seed(1)
        weights = [torch.randint(-16, 17, y.shape, generator=generator) / 8 for y in outputs]
        weights = [w.to(y.dtype).to(device) for w, y in zip(weights, outputs, strict=True)]
        leaves = [x for x in inputs if x.requires_grad]
        results += torch.autograd.grad(outputs, leaves, weights)
    return [(f"result {i}", y.detach().cpu()) for i, y in enumerate(results)]


def first_difference(
    device: torch.device,
    function: Callable[..., Any],
    *makers: Maker,
    grad: bool = True,
    rounds: int = 3,
) -> str | None:
    """Each round has other numbers. The second records launch plans, and the third replays them."""

    def attempt(seed: int) -> str | None:
        torch.manual_seed(seed)
        inputs = [make() for make in makers]
        return difference(
            _outcome(function, inputs, device, grad),
            _outcome(function, inputs, "cpu", grad),
            lambda: _outcome(function, inputs, "cpu", grad, double=True),
        )

    return next(filter(None, map(attempt, range(rounds))), None)


def _small(*shape: int, dtype: torch.dtype = torch.float32) -> Maker:
    """Eighths, whose products sum exactly in any order."""
    return lambda: (torch.randint(-4, 5, shape) / 8).to(dtype)


def _extremes(x: Tensor) -> list[Tensor]:
    x = x.detach()
    return [x.exp(), x.log(), x.tanh(), x.erf(), x.lgamma(), x.sin(), 1 / x, x.relu()]


def _adamw(weight: Tensor, grad: Tensor) -> Tensor:
    weight = weight.detach()
    weight.grad = grad.detach()
    optimizer = torch.optim.AdamW([weight], lr=0.1, foreach=True)
    for _ in range(2):
        optimizer.step()
    return weight


_EXTREMES = [-math.inf, -100, -2.5, -1, 0, 1e-30, 0.5, 100, 1e30, math.inf, math.nan]

CHECKS: dict[str, tuple[Any, ...]] = {
    "pointwise": (lambda x, y: F.gelu(x) * y.sigmoid() + y, normal(300, 1000), normal(1000)),
    "infinities and NaN": (_extremes, lambda: torch.tensor(_EXTREMES)),
    "integers": (lambda x, y: [x // y, x % y], below(1 << 40, 99), below(99, 99, low=1)),
    "float16": (torch.mul, *[normal(999, dtype=torch.float16)] * 2),
    "bfloat16": (torch.mul, *[normal(999, dtype=torch.bfloat16)] * 2),
    "transposition": (lambda x: x.t().contiguous(), normal(700, 500)),
    "sums": (lambda x: [x.sum(0), x.sum(1), x.sum()], _small(3000, 100)),
    "softmax": (lambda x: x.softmax(1), normal(130, 2100)),
    "layer norm": (lambda x, w: F.layer_norm(x, [96], w), normal(21, 96), normal(96)),
    "batch norm": (lambda x: F.batch_norm(x, None, None, training=True), normal(5, 3, 32, 20)),
    "cross entropy": (F.cross_entropy, normal(600, 12), below(12, 600)),
    "embedding": (lambda w, i: F.embedding(i, w), normal(30, 8), below(30, 300)),
    "sorting and scans": (lambda x: [*x.sort(stable=True), x.cumsum(1)], below(999, 3, 3000)),
    "pooling": (lambda x: F.max_pool2d(x, 3, 2, 1), normal(2, 8, 13, 12)),
    "product": (F.linear, _small(260, 200), _small(132, 200), _small(132)),
    "thin product": (torch.mv, _small(300, 500), _small(500)),
    "convolution": (
        lambda x, w: F.conv2d(x, w, stride=2, padding=1),
        *(_small(4, 10, 30, 30), _small(70, 10, 3, 3)),
    ),
    "attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        *[normal(2, 2, 130, 64)] * 3,
    ),
    "AdamW": (_adamw, normal(9000), normal(9000)),
}
