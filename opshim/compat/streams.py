"""`torch.Stream` and `torch.Event` for a device that runs all of its work in order."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from opshim._base.patches import around
from opshim._torch import accelerator

Synchronize = Callable[[], None]


class Stream(accelerator.Stream):
    """The one queue that all work goes to, which leaves no other stream to wait for."""

    def __new__(cls, device: torch.device, synchronize: Synchronize) -> "Stream":
        return accelerator.default_stream(cls, device)

    def __init__(self, device: torch.device, synchronize: Synchronize) -> None:
        self._synchronize = synchronize

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *error: Any) -> None:
        pass

    def synchronize(self) -> None:
        self._synchronize()

    def query(self) -> bool:
        self._synchronize()
        return True

    def wait_stream(self, stream: Any) -> None:
        pass

    def wait_event(self, event: Any) -> None:
        pass

    def record_event(self, event: Any = None) -> Any:
        event = event or Event(self.device, self._synchronize)
        event.record(self)
        return event

    def is_capturing(self) -> bool:
        return False


class Event(accelerator.Event):
    """A point in time, taken once the device has finished its work."""

    def __new__(cls, device: torch.device, synchronize: Synchronize) -> "Event":
        return super().__new__(cls, "cpu")

    def __init__(self, device: torch.device, synchronize: Synchronize) -> None:
        self._device, self._synchronize = device, synchronize
        self._time: float | None = None

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    def record(self, stream: Any = None) -> None:
        self._synchronize()
        self._time = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: Any) -> float:
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (end_event._time - self._time)


def install(
    stack: ExitStack, device: torch.device, synchronize: Synchronize, means: Callable[[Any], bool]
) -> None:
    """Make streams and events for `device`, where `means` says that an argument names it."""

    def serve(kind: type[Stream] | type[Event]) -> None:
        @around(stack, torch, kind.__name__)
        def construct(original: Any, *args: Any, **kwargs: Any) -> Any:
            by_number = len(args) > 2 or "stream_id" in kwargs
            if not by_number and means(args[0] if args else kwargs.get("device")):
                return kind(device, synchronize)
            return original(*args, **kwargs)

    serve(Stream)
    serve(Event)

    @around(stack, Tensor, "record_stream")
    def record_stream(original: Callable[..., Any], self: Tensor, stream: Any) -> None:
        if not isinstance(stream, Stream):
            original(self, stream)
