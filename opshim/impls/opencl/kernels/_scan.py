"""The generator for running totals along one dimension."""

from typing import NamedTuple

import torch
from torch import Tensor

from opshim.impls.opencl.codegen.loops import each
from opshim.impls.opencl.codegen.operands import across, coordinate, source, target
from opshim.impls.opencl.kernels._checks import at_least_1d
from opshim.impls.opencl.runtime.api import empty
from opshim.impls.opencl.runtime.programs import fill_in
from opshim.impls.shapes import resized, wrap_dim

_CHUNK = 32


class Monoid(NamedTuple):
    identity: str
    combine: str  # of `total` and the later `value`


SUM = Monoid("0", "total + value")


def scan(x: Tensor, dim: int, monoid: Monoid, dtype: torch.dtype, compute: torch.dtype) -> Tensor:
    """Total each chunk of a line, scan those totals, then sweep each chunk from its carry."""
    dim, out = wrap_dim(dim, x.dim()), empty(x.shape, dtype)
    x = at_least_1d(x)
    count = x.shape[dim]
    chunks = resized(x.shape, dim, -(-count // _CHUNK))

    def sweep(into: Tensor, carries: Tensor, running: bool) -> None:
        each(
            chunks,
            fill_in("kernels/scan.cl", size=_CHUNK, **monoid._asdict()),
            compute=compute,
            vectorize=False,
            x=source(x, across(x, dim)),
            out=target(into, across(into, dim)),
            carries=source(carries, across(carries, dim)),
            chunk=coordinate(dim, x.dim()),
            stride=x.stride(dim),
            out_stride=into.stride(dim),
            carry_stride=carries.stride(dim),
            count=count,
            running=running,
        )

    carries = empty([0] * x.dim(), compute)
    if chunks[dim] > 1:
        totals = empty(chunks, compute)
        sweep(totals, carries, running=False)
        carries = scan(totals, dim, monoid, compute, compute)
    sweep(at_least_1d(out), carries, running=True)
    return out
