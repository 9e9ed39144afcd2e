"""`torch.accelerator` for a backend that has no allocator, generator or streams in torch's C++."""

from contextlib import ExitStack
from typing import Any, NoReturn

import torch

from opshim._base.errors import DeviceError
from opshim._base.patches import replace
from opshim._torch import accelerator
from opshim.backends.live import Backend
from opshim.compat import streams
from opshim.compat.device_api import DeviceApi, default_generator

WITHOUT_GRAPHS = "Call the model directly, or turn graphs off in the library that captures them"


def install(stack: ExitStack, backend: Backend) -> None:
    device = backend.device
    # A backend with a profile is known to have none, and DirectML may crash if it is asked.
    if not (backend.is_embedded or backend.profile) and accelerator.has_streams(device):
        return

    def means(named: Any) -> bool:
        return named is None or type(named) is int or torch.device(named).type == device.type

    api = DeviceApi(device)
    streams.install(stack, device, api.synchronize, means)
    module, stream = getattr(torch, device.type), streams.Stream(device, api.synchronize)
    members: dict[str, Any] = {"Stream": torch.Stream, "Event": torch.Event}
    members |= dict.fromkeys(("current_stream", "default_stream"), lambda device=None: stream)
    for name, member in members.items():
        if not hasattr(module, name):
            replace(stack, module, name, member)
    if hasattr(torch, "accelerator"):
        answer_for(stack, device, api)


def answer_for(stack: ExitStack, device: torch.device, api: DeviceApi) -> None:
    module = getattr(torch, device.type)

    def current() -> int:
        return 0 if device.type == "cpu" else module.current_device()

    def exchange(index: int) -> int:
        before = current()
        if 0 <= index != before:
            module.set_device(index)
        return before

    accelerator.answer(
        stack,
        getDeviceIndex=current,
        setDeviceIndex=exchange,
        exchangeDevice=exchange,
        maybeExchangeDevice=exchange,
        synchronizeDevice=api.synchronize,
        getStream=lambda index: streams.Stream(device, api.synchronize),
        setStream=api.set_stream,
        getDefaultGenerator=lambda index: default_generator(api),
        isAllocatorInitialized=lambda: True,
        emptyCache=api.empty_cache,
        emptyHostCache=lambda: None,
        getDeviceStats=api.memory_stats,
        getMemoryInfo=api.mem_get_info,
        resetPeakStats=api.reset_peak_memory_stats,
        resetAccumulatedStats=api.reset_accumulated_memory_stats,
    )

    def capability(device: Any = None, /) -> dict[str, Any]:
        return {"supported_dtypes": api.supported_dtypes()}

    def graph(*args: Any, **kwargs: Any) -> NoReturn:
        raise DeviceError(f"opshim cannot capture a graph on {device.type}. {WITHOUT_GRAPHS}")

    # In place of the public function, which would keep its first answer for good.
    for name, function in (("get_device_capability", capability), ("Graph", graph)):
        if hasattr(torch.accelerator, name):
            replace(stack, torch.accelerator, name, function)
