"""The native functions behind `torch.accelerator`, and torch's own streams and events."""

import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from opshim._base.errors import raise_if_signalled
from opshim._base.patches import around, replace
from opshim._torch.dispatcher import key_of

_log = logging.getLogger(__name__)
# `torch.Stream` and `torch.Event` themselves may have been replaced by now.
Stream: Any = torch._C.Stream
Event: Any = torch._C.Event


def default_stream(cls: type, device: torch.device) -> Any:
    """An instance of a subclass of `Stream`, made without asking the device."""
    names = torch._C._autograd.DeviceType.__members__
    kind = names[key_of(device.type)]
    return Stream.__new__(cls, stream_id=0, device_index=device.index or 0, device_type=kind.value)


def has_streams(device: torch.device) -> bool:
    """Whether the backend makes streams of its own. Most give out only the default one."""
    try:
        return Stream(device).stream_id != 0
    except RuntimeError as error:
        raise_if_signalled(error)
        _log.debug("%s makes no streams: %s", device, error)
        return False


def answer(stack: ExitStack, **functions: Callable[..., Any]) -> None:
    """Replace those of the functions `torch._C._accelerator_<name>` that this torch has."""
    for name, function in functions.items():
        if hasattr(torch._C, f"_accelerator_{name}"):
            replace(stack, torch._C, f"_accelerator_{name}", function)


def translate_devices(stack: ExitStack, translate: Callable[[Any], Any]) -> None:
    """Pass each device that a function of `torch.accelerator` is given through `translate`."""

    def index_of(original: Callable[..., int], device: Any, *args: Any, **kwargs: Any) -> int:
        return original(translate(device), *args, **kwargs)

    for part in ("", ".memory", ".random"):
        module = sys.modules.get(f"torch.accelerator{part}")
        if hasattr(module, "_get_device_index"):
            around(stack, module, "_get_device_index")(index_of)
