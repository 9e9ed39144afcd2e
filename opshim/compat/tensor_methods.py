"""`Tensor.pin_memory`, `new` and `as_subclass`, which raise on some backends."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import raise_if_signalled
from opshim._base.patches import around
from opshim._torch.modes import without_modes
from opshim.backends.live import Backend


def install(stack: ExitStack, backend: Backend) -> None:
    @around(stack, Tensor, "pin_memory")
    def pin_memory(original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        try:
            return original(tensor, *args, **kwargs)
        except RuntimeError as error:
            raise_if_signalled(error)
            if not tensor.is_cpu:
                raise
        return tensor.clone()

    @around(stack, Tensor, "new")
    def new(original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        try:
            made = original(tensor, *args, **kwargs)
        except RuntimeError as error:
            raise_if_signalled(error)
            if tensor.device.type != backend.device_type:
                raise
        else:
            # Given sizes, DirectML leaves the adapter's number out.
            lost_index = made.device.index is None and tensor.device.index is not None
            return tensor.new_empty(made.shape) if lost_index and not kwargs else made
        if args and isinstance(args[0], Tensor) and args[0].device == tensor.device:
            return args[0].view_as(args[0])
        kwargs.pop("device", None)
        made = original(torch.empty(0, dtype=tensor.dtype, device="cpu"), *args, **kwargs)
        return made.to(tensor.device)

    if torch.__version__ < "2.10":
        # Under a dispatch mode, old releases fail in every op on a tensor of a subclass.
        @around(stack, Tensor, "as_subclass")
        def as_subclass(original: Any, tensor: Tensor, cls: type) -> Tensor:
            with without_modes():
                return original(tensor, cls)
