"""The cheapest cure for a faulty kernel: the same kernel on plain copies of its arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import Declined
from opshim._torch.arguments import map_tensors, memory_id, tensors_in, written_tensors
from opshim._torch.ops import Op
from opshim._torch.schema import describe

Function = Callable[..., Any]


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


def on_copies(op: Op, native: Function, is_faulty: Callable[..., object]) -> Function:
    """`native` behind contiguous copies. `is_faulty(op, args, kwargs)` says if they are no cure."""

    def run(*args: Any, **kwargs: Any) -> Any:
        tensors = {id(tensor): tensor for tensor in tensors_in((*args, *kwargs.values()))}
        written = {id(t): t for t in written_tensors(op, args, kwargs)}
        memories = [memory_id(tensor) for tensor in tensors.values()]
        if any(memories.count(memory_id(tensor)) > 1 for tensor in written.values()):
            raise Declined("its arguments share memory")
        copies = {
            key: tensor.clone(memory_format=torch.contiguous_format)
            for key, tensor in tensors.items()
            if not _is_plain(tensor)
        }
        plain_args, plain_kwargs = map_tensors(lambda t: copies.get(id(t), t), (args, kwargs))
        if is_faulty(op, plain_args, plain_kwargs):
            raise Declined("the fault holds for contiguous tensors too")
        result = native(*plain_args, **plain_kwargs)
        originals = {id(copies[key]): tensor for key, tensor in written.items() if key in copies}
        for tensor in originals.values():
            copy = copies[id(tensor)]
            (tensor if tensor.shape == copy.shape else tensor.resize_(copy.shape)).copy_(copy)
        return map_tensors(lambda t: originals.get(id(t), t), result)

    return run
