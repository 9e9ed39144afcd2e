"""`opshim.device()`: finding a backend and starting it safely."""

import importlib
import importlib.util
import sys

import torch

from opshim._base.errors import DeviceError, DeviceTimeoutError, InputError
from opshim._torch.dispatcher import private_device_type
from opshim._torch.python_device import slot_is_taken
from opshim.backends import directml, live

NAMES = (*live.PACKAGES, *live.BUILT_IN, "opencl", "cpu")
_ALIASES = {"dml": "directml"}


def device(name: str | torch.device | None = None) -> torch.device:
    """The device of a backend, such as "vulkan" or "opencl:1", imported and ready to use.

    With no name: the installed accelerator, else an OpenCL GPU, else the CPU.
    """
    if name is None:
        return _best()
    if not isinstance(name, (str, torch.device)):
        raise InputError(f"a device's name is text, such as 'vulkan', not {type(name).__name__}")
    kind, colon, number = str(name).strip().lower().partition(":")
    if colon and not (number.isascii() and number.isdigit()):
        raise InputError(f"bad device {name!r}: a whole number must follow the colon")
    chosen = _open(_ALIASES.get(kind, kind), int(number) if colon else None)
    live.notify()
    return chosen


def _open(kind: str, index: int | None) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    if kind == "opencl":
        from opshim.devices.opencl import open_device

        return open_device(index)
    if kind in live.BUILT_IN:
        if not live.is_available(kind):
            raise DeviceError(f"torch {torch.__version__} finds no {kind} device on this machine")
        return _numbered(kind, kind, index)
    if kind in live.PACKAGES:
        _load(kind)
    elif kind != private_device_type() or not slot_is_taken():
        raise InputError(f"unknown backend {kind!r}: choose from {', '.join(NAMES)}")
    if kind == "directml":
        return sys.modules["torch_directml"].device(*(() if index is None else (index,)))
    return _numbered(kind, private_device_type(), index)


def _numbered(kind: str, device_type: str, index: int | None) -> torch.device:
    count = getattr(getattr(torch, device_type, None), "device_count", None)
    if count is not None and (index or 0) >= count():
        raise DeviceError(f"there is no {kind}:{index or 0}: {kind} has {count()} device(s) here")
    return torch.device(device_type, index or 0)


def _is_installed(kind: str) -> bool:
    module = live.PACKAGES[kind][0]
    return module in sys.modules or importlib.util.find_spec(module) is not None


def _load(kind: str) -> None:
    module, distribution = live.PACKAGES[kind]
    if not _is_installed(kind):
        raise DeviceError(
            f"{distribution} is not installed. To see its gaps without it, emulate {kind!r}"
        )
    if module not in sys.modules and slot_is_taken():
        raise DeviceError(
            f"cannot load {kind}: torch has room for one out-of-tree backend in a process, and "
            f"{private_device_type()!r} has taken it. Use a new process"
        )
    if kind == "directml" and (problem := directml.adapter_problem()):
        raise DeviceError(f"torch-directml finds no usable DirectX 12 adapter ({problem})")
    try:
        importlib.import_module(module)
    except Exception as error:
        raise DeviceError(
            f"{distribution} does not load with torch {torch.__version__}: {error}"
        ) from error


def _best() -> torch.device:
    loaded = [backend.name for backend in live.present() if not backend.emulated]
    installed = [kind for kind in live.PACKAGES if _is_installed(kind)]
    for kind in (*loaded, *installed):
        try:
            return device(kind)
        except DeviceTimeoutError:
            raise  # A slow start must not send the training to the CPU.
        except DeviceError:
            continue  # Installed is not yet usable: the machine may lack the driver.
    if not slot_is_taken() and _has_opencl_gpu():
        try:
            return device("opencl")
        except DeviceError:
            pass  # This torch is too old for an embedded device.
    return torch.device("cpu")


def _has_opencl_gpu() -> bool:
    try:
        import pyopencl as cl

        platforms = cl.get_platforms()
        return any(d.type & cl.device_type.GPU for p in platforms for d in p.get_devices())
    except Exception:
        return False  # No pyopencl, no loader or no driver all mean the same here.
