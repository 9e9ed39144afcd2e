"""Fourier transforms of any length.

Stockham's algorithm takes one launch for each factor of the length, and needs no local memory.
Bluestein's turns a length with a large prime factor into a convolution of a power of two.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opshim.impls.opencl.codegen.loops import each
from opshim.impls.opencl.codegen.operands import across, coordinate, source, target, write
from opshim.impls.opencl.kernels._checks import expect
from opshim.impls.opencl.kernels.complex_numbers import DTYPES, parts
from opshim.impls.opencl.runtime.api import aten, empty, kernel, zeros
from opshim.impls.opencl.runtime.programs import read_sources
from opshim.impls.shapes import along, resized

# A pass costs each output `radix` products. Small factors are merged up to the first limit.
_RADIX, _LARGEST_PRIME = 8, 61


def _radices(size: int) -> list[int] | None:
    found = []
    while size > 1:
        choices = (*range(_RADIX, 1, -1), *range(_RADIX + 1, _LARGEST_PRIME + 1))
        radix = next((r for r in choices if size % r == 0), None)
        if radix is None:
            return None
        found.append(radix)
        size //= radix
    return found or [1]


def _roots(size: int, sign: int, dtype: torch.dtype, chirp: bool = False) -> Tensor:
    """exp(sign 2 pi i k / size) for each k, or the chirp exp(sign pi i k^2 / size)."""
    out = empty((size,), dtype)
    re, im = parts(out)
    each(
        out.shape,
        # Whole quarter turns are taken off in integers, so that the angle keeps its digits.
        """const long whole = chirp ? 2L * size : size, part = chirp ? (long)k * k % whole : k;
        const long quarters = (8 * part + whole) / (2 * whole);
        const C rest = (C)(4 * part - quarters * whole) / (2 * whole);
        const C c = cospi(rest), s = sinpi(rest), side = quarters & 2 ? -1 : 1;
        re = side * (quarters & 1 ? -s : c);
        im = direction * side * (quarters & 1 ? c : s);""",
        compute=re.dtype,
        vectorize=False,
        re=write(re),
        im=write(im),
        k=coordinate(0, 1),
        size=size,
        chirp=chirp,
        direction=sign,
    )
    return out


def _pass(
    out: Tensor, x: Tensor, roots: Tensor, dim: int, done: int, radix: int, scale: float
) -> Tensor:
    """Either tensor may be real, and either may be shorter than `roots`: a half spectrum."""
    into, given = (parts(t)[0] if t.is_complex() else t for t in (out, x))
    each(
        out.shape,
        read_sources("kernels/fft.cl"),
        compute=into.dtype,
        vectorize=False,
        out=target(into, into.stride()),
        x=source(given, across(given, dim)),
        roots=source(torch.view_as_real(roots)),
        position=coordinate(dim, out.dim()),
        size=len(roots),
        stored=x.shape[dim],
        stride=given.stride(dim),
        done=done,
        radix=radix,
        from_complex=x.is_complex(),
        to_complex=out.is_complex(),
        scale=scale,
    )
    return out


def _transform(
    x: Tensor,
    dim: int,
    size: int,
    sign: int,
    scale: float = 1.0,
    keep: int | None = None,
    real: bool = False,
) -> Tensor:
    """The first `keep` terms of the transform of length `size`, or only their real parts."""
    dtype = x.dtype.to_complex()
    whole = resized(x.shape, dim, size)
    out = empty(resized(whole, dim, keep or size), dtype.to_real() if real else dtype)
    roots, radices, done = _roots(size, sign, dtype), _radices(size), 1
    if radices is None:
        # A pass of radix 1 only converts, to and from a whole complex line.
        x = _bluestein(_pass(empty(whole, dtype), x, roots, dim, 1, 1, 1.0), dim, sign)
        radices = [1]
    for radix in radices[:-1]:
        x = _pass(empty(whole, dtype), x, roots, dim, done, radix, 1.0)
        done *= radix
    return _pass(out, x, roots, dim, done, radices[-1], scale)


def _bluestein(x: Tensor, dim: int, sign: int) -> Tensor:
    size = x.shape[dim]
    padded = 1 << (2 * size - 2).bit_length()
    chirp = _roots(size, sign, x.dtype, chirp=True)
    # The filter is the conjugate chirp at distances of either sign, around a circle.
    taps = zeros((padded,), x.dtype)
    taps[:size] = _roots(size, -sign, x.dtype, chirp=True)
    taps[padded - size + 1 :] = taps[1:size].flip(0)
    signal = zeros(resized(x.shape, dim, padded), x.dtype)
    signal.narrow(dim, 0, size).copy_(x * along(chirp, dim, x.dim()))
    response = along(_transform(taps, 0, padded, -1), dim, x.dim())
    spectrum = _transform(signal, dim, padded, -1) * response
    return _transform(spectrum, dim, padded, 1, 1 / padded, size) * along(chirp, dim, x.dim())


def _scale(x: Tensor, dims: Sequence[int], sizes: Sequence[int], normalization: int) -> float:
    expect(x.numel() and min(sizes, default=1) > 0, "something to transform")
    expect(2 * x.untyped_storage().nbytes() // x.element_size() < 2**30, "under 2**29 elements")
    expect(len(set(dims)) == len(dims) and 0 <= normalization <= 2, "valid settings")
    return float(math.prod(sizes) ** (-normalization / 2))


def _sizes(x: Tensor, dims: Sequence[int]) -> list[int]:
    expect(all(0 <= d < x.dim() for d in dims), "dimensions in range")
    return [x.shape[d] for d in dims]


def _along_each(x: Tensor, dims: Sequence[int], sign: int, scale: float = 1.0) -> Tensor:
    for dim in dims:
        x, scale = _transform(x, dim, x.shape[dim], sign, scale), 1.0
    return x


@kernel(aten._fft_c2c.default, any_dtype=True)
def complex_to_complex(x: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Tensor:
    expect(x.dtype in DTYPES, "complex64 or complex128")
    scale = _scale(x, dims, _sizes(x, dims), normalization)
    return _along_each(x, dims, -1 if forward else 1, scale) if dims else x.clone()


@kernel(aten._fft_r2c.default, any_dtype=True)
def real_to_complex(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    expect(x.dtype in (torch.float32, torch.float64) and dims, "float32 or float64")
    sizes = _sizes(x, dims)
    scale, keep = _scale(x, dims, sizes, normalization), sizes[-1] // 2 + 1 if onesided else None
    return _along_each(_transform(x, dims[-1], sizes[-1], -1, scale, keep), dims[:-1], -1)


@kernel(aten._fft_c2r.default, any_dtype=True)
def complex_to_real(x: Tensor, dims: Sequence[int], normalization: int, size: int) -> Tensor:
    expect(x.dtype in DTYPES and dims, "complex64 or complex128")
    sizes = _sizes(x, dims)
    expect(sizes[-1] > size // 2, "a half spectrum")
    scale = _scale(x, dims, [*sizes[:-1], size], normalization)
    half = _along_each(x.narrow(dims[-1], 0, size // 2 + 1), dims[:-1], 1)
    return _transform(half, dims[-1], size, 1, scale, real=True)
