"""The inverse functions of angles in float32, which shader languages get right to four digits."""

import math

import torch
from torch import Tensor

from opshim.impls.decompositions.common import INF, need, pick, pointwise, polynomial
from opshim.impls.decompositions.registry import decomposes

# Taylor's series of atan(x) / x in x squared, which has converged for x up to tan(pi / 8).
_SERIES = [(-1) ** k / (2 * k + 1) for k in range(9)]


def _angle(rise: Tensor, run: Tensor) -> Tensor:
    """The angle of a point whose coordinates are not negative."""
    need(rise.dtype is torch.float32, "single precision")
    steep = rise > run
    slope = torch.where(steep, run / rise, rise / run)
    slope = pick(rise == run, (rise != 0).to(slope.dtype), slope)
    large = slope > math.tan(math.pi / 8)
    slope = torch.where(large, (slope - 1) / (slope + 1), slope)
    angle = slope * polynomial(slope * slope, _SERIES)
    angle = torch.where(large, angle + math.pi / 4, angle)
    return torch.where(steep, math.pi / 2 - angle, angle)


def _is_negative(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() == -INF)


def _other_side(x: Tensor) -> Tensor:
    return ((1 - x) * (1 + x)).sqrt()


@decomposes("atan2")
@pointwise(2, to_float=True)
def atan2(y: Tensor, x: Tensor) -> Tensor:
    angle = _angle(y.abs(), x.abs())
    angle = torch.where(_is_negative(x), math.pi - angle, angle)
    return torch.where(_is_negative(y), -angle, angle)


@decomposes("atan")
@pointwise(1, to_float=True)
def atan(x: Tensor) -> Tensor:
    angle = _angle(x.abs(), x.new_ones(()))
    return torch.where(x < 0, -angle, angle)


@decomposes("asin")
@pointwise(1, to_float=True)
def asin(x: Tensor) -> Tensor:
    angle = _angle(x.abs(), _other_side(x))
    return torch.where(x < 0, -angle, angle)


@decomposes("acos")
@pointwise(1, to_float=True)
def acos(x: Tensor) -> Tensor:
    angle = _angle(_other_side(x), x.abs())
    return torch.where(x < 0, math.pi - angle, angle)
