"""Loading safetensors files onto a device whose name that library's Rust does not know."""

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from opshim._base.patches import around
from opshim._torch.imports import on_import


def install(stack: ExitStack, device_type: str) -> None:
    def safe_open(
        original: Callable[..., Any], filename: Any, framework: str, device: Any = "cpu", **k: Any
    ) -> Any:
        if str(device).partition(":")[0] != device_type:
            return original(filename, framework, device, **k)
        return _File(original(filename, framework, "cpu", **k), torch.device(device))

    def wrap(module: ModuleType) -> None:
        around(stack, module, "safe_open")(safe_open)

    on_import(stack, ["safetensors", "safetensors.torch"], wrap)


class _Reader:
    """One of the library's readers on the CPU, whose tensors are moved as they are read."""

    def __init__(self, reader: Any, device: torch.device) -> None:
        self._reader, self._device = reader, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)


class _Slice(_Reader):
    def __getitem__(self, index: Any) -> Tensor:
        return self._reader[index].to(self._device)


class _File(_Reader):
    def __enter__(self) -> "_File":
        self._reader.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._reader.__exit__(*error)

    def get_tensor(self, name: str) -> Tensor:
        return self._reader.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self._reader.offset_keys()}

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._reader.get_slice(name), self._device)
