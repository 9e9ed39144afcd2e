"""Products of vectors and matrices, and distances between rows."""

from typing import Any

import torch
from torch import Tensor

from opshim.impls.decompositions.common import INF, floating, full_precision, need, need_all, pick
from opshim.impls.decompositions.registry import decomposes
from opshim.impls.shapes import wrap_dim

#: The most differences between rows that are held at once.
_MOST_DIFFERENCES = 1 << 24


@decomposes("dot", "vdot")
@floating
def dot(a: Tensor, b: Tensor) -> Tensor:
    need(a.dim() == 1 and a.shape == b.shape and a.dtype == b.dtype, "two vectors alike")
    return (a * b).sum()


@decomposes("addmv")
@floating
def addmv(x: Tensor, a: Tensor, v: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    need(a.dim() == 2 and v.dim() == 1 and x.dim() <= 1, "a matrix and vectors")
    return torch.addmm(x.reshape(-1, 1), a, v.unsqueeze(1), beta=beta, alpha=alpha).squeeze(1)


@decomposes("addbmm")
@floating
def addbmm(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    need(a.dim() == b.dim() == 3 and a.shape[::2] == b.shape[:2], "two matching batches")
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@decomposes("linalg_cross")
@floating
def cross(a: Tensor, b: Tensor, *, dim: int = -1) -> Tensor:
    need(a.dim() == b.dim() > 0 and a.dtype == b.dtype, "two tensors alike")
    dim = wrap_dim(dim, a.dim())
    need(a.shape[dim] == b.shape[dim] == 3, "vectors of three")
    u, v = a.unbind(dim), b.unbind(dim)
    return torch.stack([u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))], dim)


@decomposes("_cdist_forward")
@full_precision
def cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    need(a.numel() and b.numel() and a.shape[-1] == b.shape[-1] and p >= 0, "rows to compare")
    rows = max(_MOST_DIFFERENCES // b.numel(), 1)
    apart = (some.unsqueeze(-2) - b.unsqueeze(-3) for some in a.split(rows, -2))
    return torch.cat([torch.linalg.vector_norm(each, p, -1) for each in apart], -2)


@decomposes("_cdist_backward")
@floating
def cdist_backward(grad: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    need(grad.numel() and a.numel(), "rows to compare")
    need_all(distances < INF, "finite distances")
    if not p:
        return a.new_zeros(*grad.shape[:-1], a.shape[-1])
    rows = max(_MOST_DIFFERENCES * grad.shape[-2] // max(grad.numel() * a.shape[-1], 1), 1)
    parts = []
    for pull, some, far in zip(*(x.split(rows, -2) for x in (grad, a, distances)), strict=True):
        apart, far = some.unsqueeze(-2) - b.unsqueeze(-3), far.unsqueeze(-1)
        if p == 1:
            slope = apart.sign()
        elif p == INF:
            slope = pick(apart.abs() == far, apart.sign(), 0)
        else:
            slope = apart / far if p == 2 else apart.sign() * (apart.abs() / far).pow(p - 1)
            slope = pick((far == 0) | (apart == 0), 0, slope)
        parts.append((slope * pull.unsqueeze(-1)).sum(-2))
    return torch.cat(parts, -2)


@decomposes("linear_backward")
def linear_backward(input: Tensor, grad: Tensor, weight: Tensor, mask: list[bool]) -> Any:
    """Autograd asks this of a backend that has a `linear` kernel of its own."""
    matrix = weight if weight.dim() == 2 else weight[None]
    count = input.shape[:-1].numel()
    rows, grads = input.reshape(count, matrix.shape[1]), grad.reshape(count, matrix.shape[0])
    return (
        grads.mm(matrix).view(input.shape) if mask[0] else None,
        grads.t().mm(rows).view(weight.shape) if mask[1] else None,
        grads.sum(0).view(weight.shape[:-1]) if mask[2] else None,
    )


@decomposes("matmul_backward")
def matmul_backward(
    grad: Tensor, a: Tensor, b: Tensor, wanted: list[bool]
) -> tuple[Tensor | None, ...]:
    """Autograd asks this of a backend that has a `matmul` kernel of its own."""
    left, right = a, b
    if b.dim() == 1:
        right, grad = b.unsqueeze(-1), grad.unsqueeze(-1)
    if a.dim() == 1:
        left, grad = a.unsqueeze(0), grad.unsqueeze(-2)
    return (
        (grad @ right.mT).sum_to_size(left.shape).reshape(a.shape) if wanted[0] else None,
        (left.mT @ grad).sum_to_size(right.shape).reshape(b.shape) if wanted[1] else None,
    )
