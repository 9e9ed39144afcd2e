"""Code for several CUDA cards and NCCL, on one device for each process and gloo."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from opshim._base.patches import around
from opshim._torch.trees import map_tree


def install(stack: ExitStack, device: torch.device) -> None:
    def moved(inputs: Any) -> Any:
        return map_tree(lambda tensor: tensor.to(device), inputs)

    @around(stack, nn.DataParallel, "__init__")
    def on_one_device(_: Any, self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        nn.Module.__init__(self)
        self.module, self.device_ids = module.to(device), []

    @around(stack, nn.DataParallel, "forward")
    def forward(_: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = moved((args, kwargs))
        return self.module(*args, **kwargs)

    if not torch.distributed.is_available():
        return

    @around(stack, torch.distributed, "init_process_group")
    def init(original: Callable[..., Any], backend: Any = None, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("device_id", None)
        # Left to choose, torch refuses a device that has no collectives of its own.
        return original(_without_nccl(backend or "gloo"), *args, **kwargs)

    @around(stack, torch.distributed, "new_group")
    def new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if "backend" in kwargs:
            kwargs["backend"] = _without_nccl(kwargs["backend"])
        return original(*args, **kwargs)

    @around(stack, torch.distributed, "barrier")
    def barrier(original: Callable[..., Any], *args: Any, device_ids: Any = None, **k: Any) -> Any:
        return original(*args[:2], **k)

    @around(stack, nn.parallel.DistributedDataParallel, "__init__")
    def replicate(
        original: Callable[..., Any],
        self: Any,
        module: nn.Module,
        device_ids: Any = None,
        output_device: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # The ids count CUDA devices. All that they do besides is to have the inputs moved.
        original(self, module, None, None, *args, **kwargs)
        if device_ids:
            self.register_forward_pre_hook(
                lambda _, *inputs: moved(inputs),
                with_kwargs=True,
            )


def _without_nccl(backend: Any) -> Any:
    return "gloo" if "nccl" in str(backend).lower() else backend
