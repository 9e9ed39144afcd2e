"""The special functions behind torch.distributions, to the accuracy of float32."""

import functools
import math

import torch
from torch import Tensor

from opshim.impls.decompositions.common import INF, NAN, need, pick, pointwise, polynomial
from opshim.impls.decompositions.registry import decomposes

_EULER = 0.5772156649015329
_HALF_ROOT_PI = math.sqrt(math.pi) / 2
#: From here up, the asymptotic series of the gamma function are good to the last bit.
_LARGE = 6


def _need_single(x: Tensor) -> None:
    need(x.dtype == torch.float32, "single precision or less")


@functools.cache
def _erfinv_series() -> list[float]:
    """The Taylor coefficients of erfinv(x) / x, by powers of x squared."""
    c = [1.0]
    for k in range(1, 11):
        c.append(sum(c[m] * c[k - 1 - m] / ((m + 1) * (2 * m + 1)) for m in range(k)))
    return [c[k] / (2 * k + 1) * _HALF_ROOT_PI ** (2 * k + 1) for k in range(len(c))]


@decomposes("erfinv")
@pointwise(1, to_float=True)
def erfinv(x: Tensor) -> Tensor:
    _need_single(x)
    size = x.abs()
    rest = 1 - size
    # Winitzki's approximation is good to three digits, and each Newton step doubles them. The
    # steps use erfc, since many kernels of erf are only accurate to a fixed number of decimals.
    log = (rest * (1 + size)).log()
    middle = 2 / (math.pi * 0.147) + log / 2
    y = ((middle * middle - log / 0.147).sqrt() - middle).sqrt()
    for _ in range(3):
        y = y + (y.erfc() - rest) * (y * y).exp() * _HALF_ROOT_PI
    y = pick(rest == 0, INF, y)
    return torch.where(size < 0.5, x * polynomial(x * x, _erfinv_series()), y * x.sign())


@functools.cache
def _series_at_two() -> list[float]:
    """The Taylor coefficients of lgamma(2 + t) / t, which are (zeta(k) - 1) / k up to sign."""
    terms = [
        (-1) ** k * (sum(n**-k for n in range(2, 200)) + 199.5 ** (1 - k) / (k - 1)) / k
        for k in range(2, 13)
    ]
    return [1 - _EULER, *terms]


def _lgamma_of_positive(x: Tensor) -> Tensor:
    # Stepping to the series at 2 keeps the relative accuracy around the zeros at 1 and 2.
    whole = x.round()
    t = x - whole
    product = torch.ones_like(x)
    for k in range(2, _LARGE):
        product = torch.where(whole > k, product * (t + k), product)
    step = torch.where(whole > 1, product.log(), -t.log1p() - pick(whole == 0, x.log(), 0))
    inverse = x.reciprocal()
    tail = inverse * polynomial(inverse * inverse, (1 / 12, -1 / 360, 1 / 1260))
    stirling = (x - 0.5) * (x.log() - 1) + (tail + (math.log(2 * math.pi) - 1) / 2)
    return torch.where(x < _LARGE, t * polynomial(t, _series_at_two()) + step, stirling)


def _angle(x: Tensor) -> Tensor:
    """pi * x, less the whole turns that would cost its digits."""
    return (x - x.round()) * math.pi


@decomposes("lgamma")
@pointwise(1, to_float=True)
def lgamma(x: Tensor) -> Tensor:
    _need_single(x)
    size = x.abs()
    direct = _lgamma_of_positive(size)
    reflected = math.log(math.pi) - _angle(x).sin().abs().log() - size.log() - direct
    return pick(size == INF, INF, torch.where(x < 0, reflected, direct))


@decomposes("digamma")
@pointwise(1, to_float=True)
def digamma(x: Tensor) -> Tensor:
    _need_single(x)
    positive = torch.where(x < 0, 1 - x, x)
    far = positive + _LARGE
    inverse = far.reciprocal()
    square = inverse * inverse
    y = far.log() - inverse / 2 - square * polynomial(square, (1 / 12, -1 / 120, 1 / 252))
    for k in range(_LARGE - 1, 0, -1):
        y = y - (positive + k).reciprocal()
    y = y - positive.reciprocal()
    angle = _angle(x)
    return torch.where(x < 0, pick(angle == 0, NAN, y - math.pi / angle.tan()), y)


@decomposes("polygamma")
def polygamma(order: int, x: Tensor) -> Tensor:
    need(order in (0, 1), "the digamma or the trigamma function")
    return _trigamma(x) if order else x.digamma()


@pointwise(1, to_float=True)
def _trigamma(x: Tensor) -> Tensor:
    _need_single(x)
    positive = torch.where(x < 0, 1 - x, x)
    inverse = (positive + _LARGE).reciprocal()
    y = inverse * polynomial(inverse, (1, 1 / 2, 1 / 6, 0, -1 / 30, 0, 1 / 42))
    for k in range(_LARGE - 1, -1, -1):
        y = y + (positive + k).reciprocal().square()
    return torch.where(x < 0, (math.pi / _angle(x).sin()).square() - y, y)
