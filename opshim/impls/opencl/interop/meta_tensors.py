"""Running the OpenCL kernels for another backend's tensors.

Kernel functions make views and call other torch ops, which must not reach that backend: it lacks
some, gets others wrong, and has a queue of its own. So they work on meta tensors whose
storages hold OpenCL buffers, under a mode that sends every op to an OpenCL kernel.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import Declined
from opshim._torch.arguments import map_tensors, tensors_in, with_tensors_for_numbers
from opshim._torch.dispatcher import DELEGATING, composite_kernel, cpu_kernel, has_kernel
from opshim._torch.modes import Mode, without_modes
from opshim._torch.ops import Op
from opshim._torch.schema import describe
from opshim.impls.host.call import HostCall
from opshim.impls.opencl.kernels import table, transfers
from opshim.impls.opencl.runtime.context import Runtime, current, state
from opshim.impls.opencl.runtime.pool import Block

aten = torch.ops.aten
META = torch.device("meta")
_ON_META = (aten.empty.memory_format, aten.empty_strided.default, aten.resize_.default)


class MetaSpace:
    """The space of meta tensors. One that torch made, or enlarged, gets its buffer at first use."""

    device = META

    def storage(self, block: Block) -> Any:
        storage: Any = torch.UntypedStorage(block.nbytes, device=META)
        storage.block = block
        return storage

    def tensor(self, storage: Any, dtype: torch.dtype, *place: Any) -> Tensor:
        return torch.empty(0, dtype=dtype, device=META).set_(storage, *place)

    def block_of(self, tensor: Tensor) -> Block | None:
        if not tensor.is_meta:
            return None
        storage: Any = tensor.untyped_storage()
        block = getattr(storage, "block", None)
        if block is None or block.nbytes < storage.nbytes():
            runtime = current()
            storage.block = runtime.allocate(storage.nbytes())
            if block is not None:
                runtime.copy(storage.block, 0, block, 0, block.nbytes)
        return storage.block


def can_run(op: Op, forced: bool) -> bool:
    """Whether there is a kernel. A forced op may also be made of ops that have one."""
    schema = describe(op)
    if schema.is_view or schema.is_inplace_view:
        return False
    return op in table() or (forced and bool(composite_kernel(op, DELEGATING)))


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    transfers.copy(target, source)
    return target


@functools.cache
def _kernel_of(op: Op) -> Callable[..., Any]:
    if op is aten._local_scalar_dense.default:
        return lambda tensor: tensor.cpu().item()
    kernel = _copy if op is aten.copy_.default else table().get(op)
    if kernel is None and describe(op).is_view and has_kernel(op.name(), "CPU"):
        kernel = cpu_kernel(op)
    # Never the meta kernel, which would leave its result unwritten.
    kernel = kernel or composite_kernel(op, DELEGATING)
    if kernel is None:
        raise Declined(f"there is no OpenCL kernel for {op.name()}")
    return kernel


class _OnMetaTensors(Mode):
    def __torch_dispatch__(
        self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in((*args, *kwargs.values()))
        ours = kwargs.get("device") == META or any(t.is_meta for t in tensors)
        if not ours or op in _ON_META or describe(op).is_inplace_view:
            return op(*args, **kwargs)
        with self:
            return _kernel_of(op)(*with_tensors_for_numbers(op, args), **kwargs)


@contextmanager
def serving(runtime: Runtime) -> Iterator[None]:
    """Makes `runtime` this thread's, and hides its meta tensors from the user's modes."""
    outer = state.interop
    state.interop = runtime
    try:
        with without_modes():
            yield
    finally:
        state.interop = outer


def call(
    op: Op, args: Sequence[Any], kwargs: dict[str, Any], to_meta: Callable[[Tensor], Tensor]
) -> tuple[Any, list[tuple[Tensor, Tensor]]]:
    """The result as meta tensors, and each device argument with its own. Call it in `serving`."""

    def convert(tensor: Tensor) -> Tensor:
        if tensor.is_cpu:
            return tensor
        if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
            raise Declined("the OpenCL kernels take plain dense tensors")
        return to_meta(tensor)

    on_meta = HostCall(args, kwargs, convert)
    if kwargs.get("device") is not None and kwargs["device"].type != "cpu":
        on_meta.kwargs["device"] = META
    return run_on_meta_tensors(on_meta.run, _kernel_of(op)), list(on_meta.copies.values())


def restore(
    result: Any, pairs: list[tuple[Tensor, Tensor]], adopt: Callable[[Tensor], Tensor]
) -> Any:
    """The result with the backend's tensors for meta ones: the arguments, or what `adopt` makes."""
    known = {id(meta): tensor for tensor, meta in pairs}
    return map_tensors(
        lambda t: t if t.is_cpu else known[id(t)] if id(t) in known else adopt(t), result
    )


def run_on_meta_tensors(function: Callable[..., Any], *args: Any) -> Any:
    with _OnMetaTensors():
        return function(*args)
