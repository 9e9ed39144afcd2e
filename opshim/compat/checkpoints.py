"""`torch.save` and `torch.load` for a device whose tensors have no storage, or not every dtype."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from opshim._torch import serialization
from opshim._torch.arguments import has_storage
from opshim.compat.offload.tensors import Offloader, mark
from opshim.impls.host import transfer


def install(stack: ExitStack, offloader: Offloader) -> None:
    limits = offloader.limits

    def wanted(storage: Any, location: Any) -> bool:
        if str(location).partition(":")[0] != offloader.device_type:
            return False
        # pytorch_dlprim cannot allocate an empty storage.
        if limits.dense or not storage.nbytes():
            return True
        return not has_storage(torch.empty(1, device=location))

    def place(tensor: Tensor, storage: Any, device: torch.device) -> Tensor:
        device = torch.device(device.type, device.index or 0)
        if objection := limits.objection_to(tensor):
            offloader.report("aten::_to_copy", objection)
            return mark(tensor, device)
        # One copy for each storage, so that tensors that shared memory still do.
        copies = vars(storage).setdefault("copies", {})
        if tensor.dtype not in copies:
            flat = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage)
            dtype = limits.lowered(flat.dtype)
            copies[tensor.dtype] = copy = torch.empty(flat.shape, dtype=dtype, device=device)
            serialization.when_filled(lambda: copy.data.copy_(flat.to(dtype)))
        view = copies[tensor.dtype].as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset()
        )
        return transfer.flip_lazy_bits(view, tensor).detach()

    serialization.save_from_host(stack, offloader.device_type)
    serialization.load_through_host(stack, wanted, place)
