"""Tensors of an embedded device: allocation, views and resizing over any kind of memory."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from opshim._torch.dispatcher import Kernel, cpu_kernel
from opshim._torch.python_device import point_at, storage_at, tensor_over
from opshim._torch.strides import dense_strides, span_of
from opshim.impls.structural import forms_of_set

aten = torch.ops.aten


class Block(Protocol):
    """One allocation. It hangs on the storage, so it lives exactly as long as the last view."""

    @property
    def pointer(self) -> int:
        """What `data_ptr()` reports for the storage: unique while the block lives."""


class Memory(Protocol):
    def allocate(self, nbytes: int) -> Block: ...

    def copy(self, target: Tensor, source: Tensor) -> None:
        """`target.copy_(source)`, where either tensor may be on the CPU."""


def block_of(tensor: Tensor) -> Any:
    return tensor.untyped_storage().block  # type: ignore[attr-defined]


class Tensors:
    """Makes the tensors of one device, and holds the kernels that touch only their metadata."""

    def __init__(self, device: torch.device, memory: Memory) -> None:
        self.device = device
        self.memory = memory

    def storage(self, block: Block, nbytes: int) -> Any:
        storage: Any = storage_at(block.pointer, self.device, nbytes)
        storage.block = block
        return storage

    def new_storage(self, nbytes: int) -> Any:
        return self.storage(self.memory.allocate(nbytes), nbytes)

    def new(self, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Tensor:
        storage = self.new_storage(span_of(size, stride) * dtype.itemsize)
        return tensor_over(storage, dtype, 0, size, stride)

    def empty(self, size: Sequence[int], *, memory_format: Any = None, **options: Any) -> Tensor:
        return self.empty_strided(size, dense_strides(tuple(size), memory_format), **options)

    def empty_strided(self, size: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
        device = options.get("device")
        if device is not None and device.index:
            raise RuntimeError(f"there is no {device}: this process has only {self.device}")
        return self.new(size, stride, options.get("dtype") or torch.get_default_dtype())

    def grown(self, storage: Any, nbytes: int) -> Any:
        """A storage of at least `nbytes` that starts with the contents of `storage`."""
        if nbytes <= storage.nbytes():
            return storage
        larger = self._copy_of(storage, nbytes)
        return storage if self.rebind(storage, larger.block, nbytes) else larger

    def resize_storage(self, storage: Any, nbytes: int) -> None:
        if not self.rebind(storage, self._copy_of(storage, nbytes).block, nbytes):
            raise RuntimeError(f"torch {torch.__version__} cannot resize {self.device}'s storage")

    def _copy_of(self, storage: Any, nbytes: int) -> Any:
        other = self.new_storage(nbytes)
        if kept := min(nbytes, storage.nbytes()):
            target, source = (
                tensor_over(each, torch.uint8, 0, (kept,), (1,)) for each in (other, storage)
            )
            self.memory.copy(target, source)
        return other

    def rebind(self, storage: Any, block: Block, nbytes: int) -> bool:
        """Move a storage, and with it all its views, to another block, if this torch can."""
        if not hasattr(storage, "_swap_data_ptr_"):
            return False
        # Torch swaps only when one side is empty, hence the two steps.
        storage._swap_data_ptr_(storage_at(0, self.device, 0))
        storage._swap_data_ptr_(self.storage(block, nbytes))
        storage.block = block
        return True

    def place(
        self, tensor: Tensor, storage: Any, offset: Any, size: Sequence[int], stride: Any = ()
    ) -> Tensor:
        """Point `tensor` at a part of `storage`, which grows if it has to."""
        if storage.device.type != self.device.type:
            raise RuntimeError(f"cannot set a tensor on {self.device} to {storage.device} storage")
        stride = stride or dense_strides(tuple(size))
        reach = span_of(size, stride)
        if reach:
            storage = self.grown(storage, (offset + reach) * tensor.element_size())
        point_at(tensor, storage, offset, size, stride)
        return tensor

    def resize(self, tensor: Tensor, size: Sequence[int], *, memory_format: Any = None) -> Tensor:
        if tuple(size) == tensor.shape and memory_format is None:
            return tensor
        stride = dense_strides(tuple(size), memory_format)
        return self.place(tensor, tensor.untyped_storage(), tensor.storage_offset(), size, stride)

    def copy_from(self, source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
        self.memory.copy(target, source)
        return target

    def copy_and_resize(self, source: Tensor, target: Tensor) -> Tensor:
        return self.copy_from(source, target.resize_(source.shape))

    def item(self, tensor: Tensor) -> Any:
        if not tensor.numel():
            raise RuntimeError("a Tensor with 0 elements cannot be converted to Scalar")
        host = torch.empty((), dtype=tensor.dtype, device="cpu")
        self.memory.copy(host, tensor.as_strided((), ()))
        return host.item()

    def kernels(self) -> dict[str, Kernel]:
        """Everything that a device needs before any arithmetic, by op name."""
        metadata_only = (
            aten.as_strided.default,
            aten.view.default,
            aten._reshape_alias.default,
            aten.unfold.default,
            aten.view_as_real.default,
            aten.view_as_complex.default,
            aten.is_set_to.default,
        )
        return {
            "aten::empty.memory_format": self.empty,
            "aten::empty_strided": self.empty_strided,
            "aten::resize_": self.resize,
            "aten::_copy_from": self.copy_from,
            "aten::_copy_from_and_resize": self.copy_and_resize,
            "aten::_local_scalar_dense": self.item,
            **forms_of_set(self.place),
            **{op.name(): cpu_kernel(op) for op in metadata_only},
        }
