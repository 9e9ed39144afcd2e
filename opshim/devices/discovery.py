"""`opshim.device()`: finding a backend and starting it safely."""

import importlib
import importlib.util
import logging
import sys
from collections.abc import Sequence

import torch

from opshim._base.errors import DeviceError, DeviceTimeoutError, InputError
from opshim._torch.dispatcher import private_device_type
from opshim._torch.python_device import slot_is_taken
from opshim.backends import BackendSpec, live, registry
from opshim.devices.emulated import emulate

_log = logging.getLogger(__name__)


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
    chosen = _open(registry.spec_of(kind), int(number) if colon else None)
    live.notify()
    return chosen


def open_accelerator(name: str | None, profile: str | None, imports: Sequence[str]) -> torch.device:
    """The device to read. `imports` bring a backend that opshim does not know by name."""
    emulated = None if profile is None else emulate(profile)
    for module in imports:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise InputError(f"cannot import {module!r}: {error}") from error
    chosen = emulated or device(name)
    if chosen.type == "cpu":
        raise DeviceError("there is no accelerator to read here: name one with --backend")
    return chosen


def _open(spec: BackendSpec, index: int | None) -> torch.device:
    kind = spec.name
    if kind == "cpu":
        return torch.device("cpu")
    if spec.module == "opshim":
        from opshim.devices.opencl import open_device

        return open_device(index)
    if spec.module == "torch":
        if not live.is_available(kind):
            raise DeviceError(f"torch {torch.__version__} finds no {kind} device on this machine")
        return _numbered(kind, kind, index)
    if spec.module:
        _load(spec)
    elif kind != private_device_type() or not slot_is_taken():
        raise InputError(
            f"unknown backend {kind!r}: choose from {', '.join(registry.specs())}, cpu"
        )
    return spec.device(index) or _numbered(kind, private_device_type(), index)


def _numbered(kind: str, device_type: str, index: int | None) -> torch.device:
    count = getattr(getattr(torch, device_type, None), "device_count", None)
    if count is not None and (index or 0) >= count():
        raise DeviceError(f"there is no {kind}:{index or 0}: {kind} has {count()} device(s) here")
    return torch.device(device_type, index or 0)


def _is_installed(module: str) -> bool:
    return module in sys.modules or importlib.util.find_spec(module) is not None


def _load(spec: BackendSpec) -> None:
    kind, module, distribution = spec.name, spec.module, spec.distribution
    if not _is_installed(module):
        raise DeviceError(
            f"{distribution} is not installed. To see its gaps without it, emulate {kind!r}"
        )
    if module not in sys.modules and slot_is_taken():
        raise DeviceError(
            f"cannot load {kind}: torch has room for one out-of-tree backend in a process, and "
            f"{private_device_type()!r} has taken it. Use a new process"
        )
    if problem := spec.problem():
        raise DeviceError(problem)
    try:
        importlib.import_module(module)
    except Exception as error:
        raise DeviceError(
            f"{distribution} does not load with torch {torch.__version__}: {error}"
        ) from error


def _best() -> torch.device:
    from opshim.impls.opencl.runtime import platforms

    loaded = [backend.name for backend in live.present() if not backend.emulated]
    installed = [s.name for module, s in registry.packages().items() if _is_installed(module)]
    for kind in (*loaded, *installed, None):
        try:
            if kind or (not slot_is_taken() and platforms.has_gpu()):
                return device(kind or "opencl")
        except DeviceTimeoutError:
            raise  # A slow start must not send the training to the CPU.
        except DeviceError as error:
            # Installed is not yet usable: the machine may lack the driver, or torch be too old.
            _log.debug("passing over %s: %s", kind or "opencl", error)
    return torch.device("cpu")
