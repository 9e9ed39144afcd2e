"""The seams of `torch.save` and `torch.load`."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch
import torch._weights_only_unpickler
from torch import Tensor

from opshim._base.patches import around, insert
from opshim._torch.arguments import has_storage

#: Ahead of torch's own handlers, which start at 10.
_PRIORITY = 1
_LOCATION = "opshim_location"
#: What waits for the end of a load in the old format.
_afterwards: ContextVar[list[Callable[[], Any]] | None] = ContextVar("afterwards", default=None)


def save_from_host(stack: ExitStack, device_type: str) -> None:
    """Save a tensor that has no storage as any other: torch would pickle it as a NumPy array."""

    @around(stack, Tensor, "_reduce_ex_internal")
    def reduce(original: Any, tensor: Tensor, protocol: int) -> Any:
        if tensor.device.type == device_type and not has_storage(tensor):
            host = tensor.detach().cpu().requires_grad_(tensor.requires_grad)
            setattr(host.untyped_storage(), _LOCATION, str(tensor.device))
            tensor = host
        return original(tensor, protocol)


def load_through_host(
    stack: ExitStack,
    wanted: Callable[[Any, str], bool],
    place: Callable[[Tensor, Any, torch.device], Tensor],
) -> None:
    """Restore storages on the CPU if `wanted(storage, location)`, and move each tensor by itself.

    `place(tensor, storage, device)` does that. It is told the tensor's dtype, as a storage is not.
    """

    def tag(storage: Any) -> str | None:
        return getattr(getattr(storage, "_untyped_storage", storage), _LOCATION, None)

    def restore(storage: Any, location: str) -> Any:
        if not wanted(storage, location):
            return None
        setattr(storage, _LOCATION, location)
        return storage

    def rebuild(original: Any, storage: Any, *args: Any) -> Tensor:
        tensor, location = original(storage, *args), tag(storage)
        if location is None:
            return tensor
        placed = place(tensor.detach(), storage._untyped_storage, torch.device(location))
        return placed.requires_grad_(tensor.requires_grad)

    registry = torch.serialization._package_registry
    insert(stack, "torch.serialization._package_registry", registry, (_PRIORITY, tag, restore))
    # The list of functions that `weights_only=True` allows is made once.
    forget = torch._weights_only_unpickler._get_allowed_globals.cache_clear
    stack.callback(forget)
    for name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        around(stack, torch._utils, name)(rebuild)
    forget()

    @around(stack, torch.serialization, "_legacy_load")
    def load_legacy(original: Any, *args: Any, **kwargs: Any) -> Any:
        outer = _afterwards.set([])
        try:
            loaded = original(*args, **kwargs)
            for step in _afterwards.get() or ():
                step()
            return loaded
        finally:
            _afterwards.reset(outer)


def when_filled(step: Callable[[], Any]) -> None:
    """Run `step` once storages hold their data: the old format builds the tensors first."""
    if (waiting := _afterwards.get()) is None:
        step()
    else:
        waiting.append(step)
