"""Torch's experimental support for a device written in Python, and its traps."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from opshim._torch.dispatcher import cpu_kernel, private_device_type, registered

SUPPORTED = hasattr(torch._C, "_acc") and torch.__version__ >= "2.11"

_set_storage = cpu_kernel(torch.ops.aten.set_.source_Storage_storage_offset)
storage_at = torch._C._construct_storage_from_data_pointer


def slot_is_taken() -> bool:
    return private_device_type() != "privateuseone" or any(
        name.startswith("aten::") for name in registered("PrivateUse1")
    )


def tensor_over(storage: Any, dtype: torch.dtype, offset: int, size: Any, stride: Any) -> Tensor:
    """A device tensor over `storage`, which must be large enough: it cannot grow."""
    tensor = torch._C._acc.create_empty_tensor((), dtype)
    _set_storage(tensor, storage, offset, size, stride)
    return tensor


def point_at(tensor: Tensor, storage: Any, offset: int, size: Any, stride: Any) -> None:
    _set_storage(tensor, storage, offset, size, stride)


def copy_lazy_bits(source: Tensor, target: Tensor) -> Tensor:
    """Give `target` the conjugate and negative bits of `source`."""
    if source.is_conj():
        torch._C._set_conj(target, True)
    if source.is_neg():
        torch._C._set_neg(target, True)
    return target


class _Engine:
    """Autograd's engine, raising again the exception that the device guard had to take."""

    def __init__(self, engine: Any, taken: list[BaseException]) -> None:
        self._engine, self._taken = engine, taken

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._engine.run_backward(*args, **kwargs)
        except SystemError:
            if not self._taken:
                raise
        error = self._taken.pop()
        self._taken.clear()
        raise error


def claim_slot(name: str, module: object) -> None:
    """Make this process's PrivateUse1 device a Python one called `name`, for good."""
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    taken: list[BaseException] = []
    raise_pending = ctypes.pythonapi.PyErr_Occurred
    kind = torch._C._autograd.DeviceType.PrivateUse1

    class Guard(torch._C._acc.DeviceGuard):
        def type_(self) -> Any:
            # When Python code raises in backward, torch calls this from a destructor with the
            # exception still pending, and returning in that state aborts the process.
            try:
                raise_pending()
            except BaseException as error:
                taken.append(error)
            return kind

    _setup_privateuseone_for_python_backend(name, module, device_guard=Guard())
    variable: Any = torch.autograd.Variable
    variable._execution_engine = _Engine(variable._execution_engine, taken)
