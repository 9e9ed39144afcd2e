"""Random numbers and dropout.

Each call draws a 128-bit seed from a CPU generator: the one given, or the default. So seeding,
saving and restoring a generator's state all work as they do on the CPU.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from opshim._torch.strides import is_dense
from opshim.impls.opencl.codegen.elementwise import elementwise
from opshim.impls.opencl.kernels._checks import expect
from opshim.impls.opencl.runtime import seeds
from opshim.impls.opencl.runtime.api import (
    aligned,
    aten,
    empty,
    empty_like,
    kernel,
    limits,
    program,
    scalar,
)
from opshim.impls.opencl.runtime.layout import broadcast_shape, check_writable
from opshim.impls.opencl.runtime.recording import Varying
from opshim.impls.opencl.runtime.replay import replayed

_random = functools.partial(kernel, replay=False)
_CPU = torch.device("cpu")
_INT64 = torch.iinfo(torch.int64)
_UNIT, _OPEN_UNIT = "unit(bits.xy)", "open_unit(bits.xy)"


def _real(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


@replayed
def _launch(
    out: Tensor, given: Tensor | None, draw: str, seed: Varying, reals: Any, low: int, count: int
) -> None:
    check_writable(out)
    dense = out if is_dense(out) and given is None else empty(out.shape, out.dtype)
    real = _real(out.dtype)
    numbers = [scalar(value, real) for value in (*reals, 0, 0, 0)[:3]]
    numbers += [scalar(value, torch.int64) for value in (low, count)]
    program("kernels/random.cl", T=out.dtype, REAL=real, DRAW=draw).each(
        "draw", out.numel(), dense, given, out.numel(), seed, *numbers
    )
    if dense is not out:
        out.copy_(dense)


def _fill(out: Tensor, generator: Any, draw: str, *reals: float) -> Tensor:
    _launch(out, None, draw, seeds.seed(generator), reals, 0, 0)
    return out


def _floats(x: Tensor) -> Tensor:
    expect(x.is_floating_point(), "a floating-point tensor")
    return x


@functools.lru_cache(maxsize=256)
def _stored_bounds(low: float, high: float, dtype: torch.dtype) -> tuple[float, float]:
    """The least and the greatest value of the dtype in [low, high)."""
    bounds = torch.tensor([low, high], dtype=torch.float64, device=_CPU).to(dtype)
    return bounds[0].item(), torch.nextafter(bounds[1], bounds[0]).item()


@_random(aten.uniform_.default)
def uniform_(x: Tensor, low: float = 0.0, high: float = 1.0, *, generator: Any = None) -> Tensor:
    largest = torch.finfo(_floats(x).dtype).max
    expect(-largest <= low <= high <= largest and high - low <= largest, "ordered, finite bounds")
    first, last = _stored_bounds(low, high, x.dtype)
    return _fill(x, generator, f"fmin(a + b * {_UNIT}, c)", first, high - first, last)


@_random(aten.normal_.default)
def normal_(x: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Any = None) -> Tensor:
    expect(std >= 0, "a deviation that is not negative")
    return _fill(_floats(x), generator, "a + b * gaussian(bits)", mean, std)


@_random(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def normal(mean: Any, std: Any = 1.0, *, generator: Any = None) -> Tensor:
    tensors = [_floats(v) for v in (mean, std) if isinstance(v, Tensor)]
    expect(isinstance(std, Tensor) or std >= 0, "a deviation that is not negative")
    noise = normal_(empty(broadcast_shape(tensors), tensors[0].dtype), generator=generator)
    return elementwise(
        "CHECK(s >= 0) * z * s + m",
        {"z": noise, "s": std, "m": mean},
        out=noise,
        error="normal expects all elements of std >= 0.0",
    )


@_random(aten.log_normal_.default)
def log_normal_(x: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Any = None) -> Tensor:
    expect(std > 0, "a positive deviation")
    return _fill(_floats(x), generator, "exp(a + b * gaussian(bits))", mean, std)


@_random(aten.exponential_.default)
def exponential_(x: Tensor, rate: float = 1.0, *, generator: Any = None) -> Tensor:
    expect(rate > 0, "a positive rate")
    return _fill(_floats(x), generator, f"-log({_OPEN_UNIT}) / a", rate)


@_random(aten.cauchy_.default)
def cauchy_(x: Tensor, median: float = 0.0, width: float = 1.0, *, generator: Any = None) -> Tensor:
    expect(width > 0, "a positive width")
    return _fill(_floats(x), generator, f"a + b * tanpi({_OPEN_UNIT} - 0.5f)", median, width)


@_random(aten.geometric_.default)
def geometric_(x: Tensor, p: float, *, generator: Any = None) -> Tensor:
    expect(0 < p < 1 and x.dtype is not torch.bool, "a probability strictly between 0 and 1")
    return _fill(x, generator, f"ceil(log({_OPEN_UNIT}) / a)", math.log1p(-p))


@_random(aten.bernoulli_.float, aten.bernoulli_.Tensor)
def bernoulli_(x: Tensor, p: Any = 0.5, *, generator: Any = None) -> Tensor:
    if not isinstance(p, Tensor):
        expect(0 <= p <= 1, "a probability")
        return _fill(x, generator, f"{_UNIT} < a", p)
    expect(not p.is_cpu or not p.dim(), "probabilities on the device")
    noise = uniform_(empty(x.shape, _real(_floats(p).dtype)), generator=generator)
    return elementwise(
        "CHECK(p >= 0 && p <= 1) && u < p",
        {"u": noise, "p": p},
        out=x,
        error="bernoulli expects all probabilities to be between 0 and 1",
    )


@_random(aten.bernoulli.out)
def bernoulli(p: Tensor, *, generator: Any = None, out: Tensor) -> Tensor:
    return bernoulli_(out.resize_(_floats(p).shape), p, generator=generator)


def _whole_numbers(dtype: torch.dtype) -> tuple[int, int]:
    """The range in which the dtype holds every integer."""
    if dtype.is_floating_point:
        most = round(2 / torch.finfo(dtype).eps)
        return -most, most
    return (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


@_random(aten.random_.default, aten.random_.to, getattr(aten.random_, "from"))
def random_(x: Tensor, *bounds: int | None, generator: Any = None) -> Tensor:
    least, most = _whole_numbers(x.dtype)
    low, high = (0, None, *bounds)[-2:] if len(bounds) != 1 else (0, bounds[0])
    assert low is not None
    high = most + 1 if high is None else high
    expect(least <= low < high <= most + 1, "a range that the dtype holds")
    # A range of 2^64 wraps around to 0.
    draw = "(long)(low + (range ? upsample(bits.x, bits.y) % range : upsample(bits.x, bits.y)))"
    _launch(x, None, draw, seeds.seed(generator), (), low, high - low)
    return x


@_random(aten.randperm.generator_out)
def randperm(count: int, *, generator: Any, out: Tensor) -> Tensor:
    expect(0 <= count <= _whole_numbers(out.dtype)[1] + 1, "a count that the dtype holds")
    keys = random_(empty((count,), torch.int64), _INT64.min, None, generator=generator)
    return out.resize_(count).copy_(keys.argsort())


@_random(aten._standard_gamma.default)
def standard_gamma(shape: Tensor, generator: Any = None) -> Tensor:
    out = empty(_floats(shape).shape, shape.dtype)
    draw = "fmax(gamma(T_LOAD(given, i), seed, i), a)"
    smallest = torch.finfo(shape.dtype).tiny
    _launch(out, shape.contiguous(), draw, seeds.seed(generator), (smallest,), 0, 0)
    return out


@_random(aten._sample_dirichlet.default)
def dirichlet(concentration: Tensor, generator: Any = None) -> Tensor:
    # With small concentrations, every float32 draw of a row can underflow.
    expect(concentration.dim() and limits().fp64, "a dimension, and a device with float64")
    draws = standard_gamma(_floats(concentration).double(), generator)
    shares = (draws / draws.sum(-1, keepdim=True)).to(concentration.dtype)
    return shares.clamp_(torch.finfo(shares.dtype).tiny, _stored_bounds(0, 1, shares.dtype)[1])


@_random(aten.rrelu_with_noise.default)
def rrelu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> Tensor:
    if not training:
        return aten.leaky_relu(_floats(x), (lower + upper) / 2)
    expect(noise.shape == x.shape, "noise of the input's shape")
    slopes = uniform_(empty_like(x), lower, upper, generator=generator)
    return x * elementwise("x <= 0 ? s : 1", {"x": x, "s": slopes}, out=noise)


@_random(aten.multinomial.default)
def multinomial(
    weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None
) -> Tensor:
    expect(_floats(weights).dim() in (1, 2) and weights.numel(), "one or two dimensions")
    expect(count > 0 and (replacement or count <= weights.shape[-1]), "a count in range")
    real = _real(weights.dtype)
    checked = elementwise(
        "CHECK(w >= 0 && isfinite(w) && total > 0) * w / total",
        {"w": weights, "total": weights.sum(-1, keepdim=True, dtype=real)},
        dtype=real,
        error="invalid multinomial distribution (inf, nan, an element < 0 or a sum of 0)",
    )
    if count == 1 or not replacement:
        # The first of several exponential clocks to ring is each one in proportion to its rate.
        checked /= exponential_(empty(weights.shape, real), generator=generator)
        return checked.argmax(-1, keepdim=True) if count == 1 else checked.topk(count).indices
    totals = checked.cumsum(-1).contiguous()
    noise = uniform_(empty((*weights.shape[:-1], count), real), generator=generator)
    places = torch.searchsorted(totals, noise * totals[..., -1:], right=True)
    return places.clamp_(max=weights.shape[-1] - 1)


@replayed
def _drop(x: Tensor, p: float, seed: Varying) -> tuple[Tensor, Tensor]:
    x = x if is_dense(x) else x.contiguous()
    out, mask = empty_like(x), empty_like(x, torch.bool)
    scale = scalar(1 / (1 - p) if p < 1 else 0, x.dtype)
    program("kernels/random.cl", T=x.dtype, REAL=torch.float32).each(
        "dropout", -(-x.numel() // 4), out, mask, x, x.numel(), aligned(x), seed, 1.0 - p, scale
    )
    return out, mask


@_random(aten.native_dropout.default)
def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), empty_like(x, torch.bool).fill_(True)
    expect(0 <= p <= 1, "a probability")
    return _drop(_floats(x), p, seeds.seed(None))
