"""Products of strided matrices."""

import logging
import struct
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from opshim.impls.opencl.products import clblast, tuning
from opshim.impls.opencl.products.contraction import Access, Contraction, Triangle
from opshim.impls.opencl.products.makers import CHUNK
from opshim.impls.opencl.products.schedules import THIN_ROWS
from opshim.impls.opencl.products.units import trials
from opshim.impls.opencl.products.units.jobs import Job
from opshim.impls.opencl.runtime.api import Declined, aligned, empty, to_device

_log = logging.getLogger(__name__)
_GEOMETRY = struct.Struct("17i")
# Packing an element takes about as long as so many multiplications of the portable kernel.
_PACKING = 48
# The m, n and k of a trial: enough to time, and no whole number of tiles or slabs.
_SAMPLE = (1139, 1148, 2040)


def multiply(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    out: Tensor | None = None,
    triangle: Triangle = Triangle.NONE,
    precision: torch.dtype | None = None,
) -> Tensor:
    """alpha * a @ b + beta * bias, for matrices with up to two batch dimensions and any strides.

    `out` must not overlap an input: while a product is tuned, it is written many times.
    With a 16-bit `precision` any of the tensors may be float32, and is rounded to it.
    """
    if out is None:
        out = empty((*a.shape[:-1], b.shape[-1]), a.dtype)
    work = describe(a, b, out, bias, alpha, beta, triangle)
    if precision and any(x is not None and x.dtype is not precision for x in (a, b, bias, out)):
        work = replace(work, narrow=precision)
    if not _ran_on_units(work) and (work.narrow or not clblast.run_if_faster(work)):
        tuning.run(work)
    return out


def _ran_on_units(work: Contraction) -> bool:
    dtype = work.narrow or work.c.dtype
    units = trials.offered(dtype, work.multiplications)
    if units is None or work.triangle is not Triangle.NONE or min(work.m, work.n) <= THIN_ROWS:
        return False
    # A float32 operand that is used only a few times is better rounded as it is read.
    uses = ((work.a, work.n), (work.b, work.m))
    if any(x.dtype is not dtype and count < _PACKING for x, count in uses):
        return False
    try:
        on_units(work, Job(units, dtype))
    except (Declined, torch.OutOfMemoryError) as error:
        _log.debug("passing over the matrix units: %s", error)
        return False
    return True


def on_units(work: Contraction, job: Job) -> None:
    """Operands keep their direction in memory, so most need no copy and the rest a plain one."""
    a, b = (
        job.padded(x)[..., : work.k] if access.along_k else job.lines(x.mT).mT
        for x, access in ((work.a, work.a_access), (work.b, work.b_access))
    )
    packed = replace(
        work,
        a=a,
        b=b,
        geometry=_geometry(a, b, work.c, work.bias),
        a_access=work.a_access._replace(width=CHUNK),
        b_access=work.b_access._replace(width=CHUNK),
    )
    job.run(packed, _sampler)


def _sampler(like: Contraction) -> Callable[[Job | None], Tensor]:
    (m, n, k), dtype, types = _SAMPLE, like.a.dtype, like.dtypes
    a, b, bias = trials.noise(m, k).to(dtype), trials.noise(n, k).to(dtype), trials.noise(n)
    plain = to_device(a), to_device(b).mT, to_device(bias.to(dtype))
    left, right = _laid_out(a, like.a_access), _laid_out(b, like.b_access).mT
    own_bias = to_device(bias.to(types["TD"]))

    def do(job: Job | None) -> Tensor:
        if job is None:  # in one form, so that all trials share one portable program
            return multiply(*plain, alpha=0.5, beta=2)
        out = empty((m, n), types["TC"])
        work = describe(left, right, out, own_bias, alpha=0.5, beta=2)
        on_units(replace(work, narrow=like.narrow), job)
        return out

    return do


def _laid_out(rows: Tensor, access: Access) -> Tensor:
    """CPU rows on the device, in lines of whole chunks that end in NaNs."""
    lines = rows if access.along_k else rows.mT
    length = lines.shape[1]
    padded = torch.nn.functional.pad(lines, (0, -length % CHUNK), value=torch.nan)
    lines = to_device(padded)[:, :length]
    return lines if access.along_k else lines.mT


def describe(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    bias: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    triangle: Triangle = Triangle.NONE,
) -> Contraction:
    """The product as a contraction, whose tensors all have four dimensions."""
    a, b, c = (x if x.dim() == 4 else x.view(*(1,) * (4 - x.dim()), *x.shape) for x in (a, b.mT, c))
    bias = None if bias is None or beta == 0 else bias.expand(c.shape)
    if triangle is Triangle.NONE and _better_transposed(c):
        a, b, c = b, a, c.mT
        bias = None if bias is None else bias.mT
    outer, inner, m, n = c.shape
    return Contraction(
        operands="matrix.cl",
        defines=(),
        geometry=_geometry(a, b, c, bias),
        a=a,
        b=b,
        c=c,
        bias=bias,
        m=m,
        n=n,
        k=a.shape[3],
        batches=outer * inner,
        a_access=_access(a),
        b_access=_access(b),
        c_width=vector_width(c, 3),
        alpha=alpha,
        beta=beta,
        triangle=triangle,
    )


def _geometry(a: Tensor, b: Tensor, c: Tensor, bias: Tensor | None) -> bytes:
    strides = [(0,) * 4 if x is None else strides_of(x) for x in (a, b, c, bias)]
    return _GEOMETRY.pack(
        c.shape[1], *(s[d] for d in (0, 1) for s in strides), *(x for s in strides for x in s[2:])
    )


def _better_transposed(c: Tensor) -> bool:
    m, n = c.shape[2:]
    if min(m, n) <= THIN_ROWS:
        return n < m
    return c.stride(2) < c.stride(3)


def strides_of(x: Tensor) -> tuple[int, ...]:
    # A dimension of one element may have any stride, however large.
    return tuple(s if size > 1 else 0 for size, s in zip(x.shape, x.stride(), strict=True))


def _access(x: Tensor) -> Access:
    across, along = strides_of(x)[2:]
    along_k = not across or 0 < along < across
    return Access(along_k, vector_width(x, 3 if along_k else 2))


def vector_width(x: Tensor, dim: int) -> int:
    """How many elements along `dim` can be loaded at once."""
    strides = strides_of(x)
    others = (stride for d, stride in enumerate(strides) if d != dim)
    whole = strides[dim] == 1 and not any(size % 4 for size in (x.shape[dim], *others))
    return 4 if whole and aligned(x) else 1
