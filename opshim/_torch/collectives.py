"""The dispatcher's side of torch.distributed: its ops, groups and work handles."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup, Work

from opshim._torch.dispatcher import registered
from opshim._torch.ops import Op, lookup


def collectives() -> list[Op]:
    """The ops that gloo serves for CPU tensors and that a device tensor can reach."""
    names = registered("CPU") - {"c10d::check_for_nan", "c10d::monitored_barrier_"}
    return [op for name in names if name.startswith("c10d::") and (op := lookup(name))]


def has_own_backend(args: tuple[Any, ...], device_type: str) -> bool:
    """Whether the process group among a collective's arguments can talk between such devices."""
    group = ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))
    if all(device.type != device_type for device in group._device_types):
        return False
    return group._get_backend(torch.device(device_type)).name() != "gloo"


def finished_work(value: Any) -> Any:
    """A handle that is complete, and whose future holds `value`."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(value)
    c10d: Any = torch._C._distributed_c10d
    return c10d._create_work_from_future(future).boxed()


def work_then(work: Any, finish: Callable[[], None]) -> Any:
    """A handle whose first `wait()` waits for `work` and then calls `finish`."""
    return _Deferred(work, finish).boxed()


class _Deferred(Work):
    # C++ holds only the base object: without its Python half, `wait` would not be overridden.
    _waiting: set["_Deferred"] = set()  # noqa: RUF012

    def __init__(self, work: Any, finish: Callable[[], None]) -> None:
        super().__init__()
        self._work, self._finish = work, finish
        self._waiting.add(self)

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        if self in self._waiting:
            self._work.wait(*args, **kwargs)
            self._finish()
            self._waiting.discard(self)
        return True

    def is_completed(self) -> bool:
        return self not in self._waiting

    def _source_rank(self) -> int:
        return self._work._source_rank()
