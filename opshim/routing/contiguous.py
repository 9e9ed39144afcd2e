"""The cheapest cure for a faulty kernel: the same kernel on plain copies of its arguments."""

from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import Declined
from opshim._torch.arguments import memory_id, tensors_in, written_tensors
from opshim._torch.dispatcher import Kernel
from opshim._torch.ops import Op
from opshim._torch.schema import describe
from opshim.impls.host.call import HostCall


def _is_plain(tensor: Tensor) -> bool:
    # A device's kernel reads a 0-d CPU tensor itself, and MPS's may miss its offset.
    if (tensor.is_cpu and tensor.dim()) or tensor.layout is not torch.strided:
        return True
    return tensor.is_contiguous() and not tensor.storage_offset()


def could_help(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    schema = describe(op)
    if schema.is_view or schema.is_inplace_view or "as_strided" in op.name():
        return False  # Their meaning depends on the layout.
    return not all(map(_is_plain, tensors_in((*args, *kwargs.values()))))


def on_copies(op: Op, native: Kernel, is_faulty: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    """`native` behind contiguous copies. `is_faulty(op, args, kwargs)` says if they are no cure."""
    tensors = {id(tensor): tensor for tensor in tensors_in((*args, *kwargs.values()))}
    written = written_tensors(op, args, kwargs)
    memories = [memory_id(tensor) for tensor in tensors.values()]
    if any(memories.count(memory_id(tensor)) > 1 for tensor in written):
        raise Declined("its arguments share memory")
    call = HostCall(args, kwargs, _plain)
    if is_faulty(op, call.args, call.kwargs):
        raise Declined("the fault holds for contiguous tensors too")
    result = call.run(native)
    call.write_back(written, _store)
    return call.results(result, lambda tensor: tensor)


def _plain(tensor: Tensor) -> Tensor:
    return tensor if _is_plain(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def _store(tensor: Tensor, copy: Tensor) -> None:
    (tensor if tensor.shape == copy.shape else tensor.resize_(copy.shape)).copy_(copy)
