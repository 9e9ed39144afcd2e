"""Kernels that run in place on pytorch_dlprim's buffers.

A storage's data pointer there is its `cl_mem`. The backend's queue is out of reach, so ours
starts when theirs is idle, and is idle again before the call returns.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from opshim._torch.arguments import accelerator_in
from opshim._torch.ops import Op
from opshim._torch.python_device import point_at
from opshim.errors import Declined
from opshim.impls.opencl import guests, platforms
from opshim.impls.opencl.memory import block_of
from opshim.impls.opencl.pool import Block, Buffer
from opshim.impls.opencl.runtime import Runtime


def _wrap(storage: Any) -> Block:
    import pyopencl as cl

    address = storage.data_ptr()
    memory = cl.Buffer.from_int_ptr(address, retain=True)
    return Block(Buffer(memory, storage.nbytes(), address, storage), storage.nbytes(), None)


class _ForeignRuntime(Runtime):
    """It shares the backend's context, and takes all memory from the backend's allocator."""

    def __init__(self, device: torch.device) -> None:
        self._home = device
        context = self.allocate(1).memory.context
        super().__init__(context.devices[0], guests.StandIns(), context)

    def allocate(self, nbytes: int) -> Block:
        owner = torch.empty(max(nbytes, 1), dtype=torch.uint8, device=self._home)
        return _wrap(owner.untyped_storage())


@functools.cache
def _runtime(device: torch.device) -> Runtime:
    if not platforms.devices():
        raise Declined(platforms.NO_RUNTIME)
    return _ForeignRuntime(device)


def run(op: Op, *args: Any, **kwargs: Any) -> Any:
    device = accelerator_in(args, kwargs)
    if device is None:
        raise Declined("no argument is on the device")
    device = torch.device(device.type, device.index or 0)
    runtime = _runtime(device)
    storages: dict[int, Any] = {}

    def stand_in(tensor: Tensor) -> Tensor:
        if tensor.device != device:
            raise Declined("the tensors are on different devices")
        storage = tensor.untyped_storage()
        if not storage.nbytes():
            return torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
            )
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = runtime.space.storage(_wrap(storage))
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return runtime.space.tensor(storages[storage.data_ptr()], tensor.dtype, *place)

    def follow(tensor: Tensor, model: Tensor) -> Tensor:
        storage = block_of(model).buffer.owner
        point_at(tensor, storage, model.storage_offset(), model.shape, model.stride())
        return tensor

    getattr(torch, device.type).synchronize(device)
    with guests.serving(runtime):
        try:
            result, pairs = guests.call(op, args, kwargs, stand_in)
            for tensor, model in pairs:
                if tensor.shape != model.shape:  # an `out=` argument was resized
                    follow(tensor, model)
            return guests.restore(
                result, pairs, lambda t: follow(torch.empty(0, dtype=t.dtype, device=device), t)
            )
        finally:
            runtime.finish()
