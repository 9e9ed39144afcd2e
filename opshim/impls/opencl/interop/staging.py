"""Serving a backend whose memory OpenCL cannot reach, by copies through the host.

That is two copies more than the CPU route makes, so only much arithmetic repays it.
"""

from __future__ import annotations

import functools
import math
import os
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from opshim._base.errors import Declined, DeviceError
from opshim._torch.arguments import accelerator_in, memory_id, tensors_in, written_tensors
from opshim._torch.ops import Op
from opshim._torch.schema import describe
from opshim.impls.host import transfer

if TYPE_CHECKING:
    from opshim.impls.opencl.runtime.context import Runtime

_MATRIX_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "addbmm")
_CONVOLUTIONS = ("convolution", "convolution_overrideable")
_GRADIENTS = ("convolution_backward", "convolution_backward_overrideable")
# A desktop CPU does about ten multiplications while one byte makes the two extra trips. The
# margin covers the results' bytes and the GPU's own time; the floor, the fixed costs.
_MULTIPLICATIONS_PER_BYTE = 48
_FEWEST_MULTIPLICATIONS = 1 << 29


def _name(op: Op) -> str:
    return op.name().removeprefix("aten::").partition(".")[0].rstrip("_")


def is_product(op: Op) -> bool:
    return _name(op) in _MATRIX_PRODUCTS + _CONVOLUTIONS + _GRADIENTS


def _multiplications(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    if _name(op) in _MATRIX_PRODUCTS:
        a, b = tensors_in(args)[-2:]
        return a.numel() * math.prod(b.shape[-1:])
    bound = describe(op).bind(args, kwargs)
    image, weight = bound["input"], bound["weight"]
    count = image.numel() * weight.numel() // max(math.prod(image.shape[1:2]), 1)
    if not bound["transposed"]:
        count //= max(math.prod(bound["stride"]), 1)
    return count * sum(bound.get("output_mask", [True])[:2])


def repays(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    moved = sum(t.numel() * t.element_size() for t in tensors_in(args))
    least = max(_FEWEST_MULTIPLICATIONS, _MULTIPLICATIONS_PER_BYTE * moved)
    return _multiplications(op, args, kwargs) >= least


@functools.cache
def _runtime() -> Runtime | str:
    """The runtime, or why there is none."""
    from opshim.impls.opencl.interop import meta_tensors
    from opshim.impls.opencl.runtime import context, platforms

    try:
        return context.Runtime(platforms.choose(None), meta_tensors.MetaSpace())
    except DeviceError as error:
        return str(error)


class Staged:
    staged = True

    def __init__(self, op: Op, forced: bool) -> None:
        self._op, self._forced = op, forced

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._forced and not repays(self._op, args, kwargs):
            raise Declined("the call is too small to repay the copies")
        runtime = _runtime()
        if isinstance(runtime, str):
            raise Declined(runtime)
        if runtime.limits.is_cpu and not self._forced and not os.environ.get("PYOPENCL_CTX"):
            raise Declined("the only OpenCL device is the CPU")
        try:
            return _stage(runtime, self._op, args, kwargs)
        except torch.cuda.OutOfMemoryError as error:
            raise Declined(str(error)) from None
        finally:
            runtime.pool.empty()  # the GPU's memory is the backend's to use


def _stage(runtime: Runtime, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from opshim.impls.opencl.interop import meta_tensors
    from opshim.impls.opencl.kernels import transfers
    from opshim.impls.opencl.runtime import memory

    device = accelerator_in(args, kwargs)
    if device is None or not meta_tensors.can_run(op, forced=True):
        raise Declined(f"there is no OpenCL kernel for {op.name()}")
    written = {id(t): t for t in written_tensors(op, args, kwargs)}
    if len({memory_id(t) for t in written.values()}) < len(written):
        raise Declined("two of the written tensors share memory")
    outs = {id(t) for t in tensors_in([kwargs.get(name) for name in describe(op).outs])}
    unread = outs - {id(t) for t in tensors_in(args)}

    def upload(tensor: Tensor) -> Tensor:
        if id(tensor) in unread:
            return memory.empty(tensor.shape, tensor.dtype)
        host = transfer.to_host(tensor)
        strides = host.stride() if transfer.is_dense(host) else None
        meta = memory.empty(host.shape, host.dtype, strides)
        transfers.copy(meta, host)
        transfer.meter.bytes += meta.nbytes
        return meta

    def download(meta: Tensor) -> Tensor:
        transfer.meter.bytes += meta.nbytes
        return meta_tensors.run_on_meta_tensors(Tensor.cpu, meta)

    with meta_tensors.serving(runtime):
        result, pairs = meta_tensors.call(op, args, kwargs, upload)
        result = meta_tensors.restore(
            result, pairs, lambda t: transfer.to_device(download(t), device)
        )
        changes = [(t, download(meta)) for t, meta in pairs if id(t) in written]
        runtime.finish()
    for tensor, host in changes:
        if tensor.shape != host.shape:
            tensor.resize_(host.shape)
        transfer.write_back(tensor, host)
    return result
