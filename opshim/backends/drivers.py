"""Which driver runs a device, asked in the way that each backend allows."""

from __future__ import annotations

import ctypes
import platform
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any
from uuid import UUID

import torch

from opshim.backends.live import Backend

# From dxcore_interface.h: three interfaces, the attribute of the adapters that can run DirectML,
# and the property that holds a driver's version.
_FACTORY = UUID("78ee5945-c36e-4b13-a669-005dd11c0f06").bytes_le
_LIST = UUID("526c7776-40e9-459b-b711-f32ad76dfc28").bytes_le
_ADAPTER = UUID("f0db4c7f-fe5a-42a2-bd62-f2a6cf6fc83e").bytes_le
_CORE_COMPUTE = UUID("248e2800-a793-4724-abaa-23a6de1be090").bytes_le
_DRIVER_VERSION = 1


@cache
def driver_of(backend: Backend, index: int) -> str | None:
    """Text that changes with the device and with its driver. None if the backend does not tell."""
    if backend.emulated:
        return repr(backend.profile and backend.profile.to_dict())
    ask = _ASK.get(backend.name)
    try:
        return None if ask is None else ask(index)
    except Exception:
        return None  # Each library fails in its own way, and none of them is needed to train.


def _directml(index: int) -> str:
    name = sys.modules["torch_directml"].device_name(index).strip("\0 ")
    return f"{name}, drivers {', '.join(_dxcore_versions())}"


def _dxcore_versions() -> list[str]:
    """Those of all adapters, as torch-directml does not say which one an index stands for."""
    dxcore = ctypes.CDLL("dxcore.dll" if sys.platform == "win32" else "libdxcore.so")
    with ExitStack() as stack:

        def made(create: Callable[..., int], *args: Any) -> ctypes.c_void_p:
            interface = ctypes.c_void_p()
            _succeed(create(*args, ctypes.byref(interface)))
            stack.callback(_method(interface, 2))  # Release
            return interface

        factory = made(dxcore.DXCoreCreateAdapterFactory, _FACTORY)
        adapters = made(_method(factory, 3), 1, _CORE_COMPUTE, _LIST)  # CreateAdapterList
        versions = []
        for number in range(_method(adapters, 4)()):  # GetAdapterCount
            adapter = made(_method(adapters, 3), number, _ADAPTER)  # GetAdapter
            parts = (ctypes.c_uint16 * 4)()
            _succeed(_method(adapter, 6)(_DRIVER_VERSION, ctypes.c_size_t(8), parts))  # GetProperty
            versions.append(".".join(map(str, parts[::-1])))
    if not versions:
        raise OSError("DXCore lists no adapter")
    return sorted(versions)


def _method(interface: ctypes.c_void_p, slot: int) -> Callable[..., int]:
    """A COM object's method, by its place in the object's table."""
    table = ctypes.cast(interface, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
    function = ctypes.CFUNCTYPE(ctypes.c_int32)(table[slot])
    return lambda *args: function(interface, *args)


def _succeed(status: int) -> None:
    if status:
        raise OSError(f"the driver answered with status {status}")


def _vulkan(index: int) -> str:
    found = sys.modules["torchvulkan"].get_device_properties(index)
    return f"{found.name} ({found.vendor_id}:{found.device_id}), driver {found.driver_version}"


def _cuda(index: int) -> str:
    # Torch knows only the version of CUDA's interface, which many driver releases share.
    nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    version = ctypes.create_string_buffer(80)
    _succeed(nvml.nvmlInit_v2())
    try:
        _succeed(nvml.nvmlSystemGetDriverVersion(version, len(version)))
    finally:
        nvml.nvmlShutdown()
    libraries = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    return f"{torch.cuda.get_device_name(index)}, driver {version.value.decode()}, {libraries}"


def _xpu(index: int) -> str:
    found = torch.xpu.get_device_properties(index)
    return f"{found.name}, driver {found.driver_version}"


def _mps(index: int) -> str:
    # Metal's driver is a part of macOS, and the kernel's build names the family of the chip.
    return f"macOS {platform.mac_ver()[0]}, {platform.version()}"


def _opencl(index: int) -> str:
    from opshim.impls.opencl.runtime import context

    return _opencl_driver(context.current().device)


def _ocl(index: int) -> str | None:
    from opshim.impls.opencl.runtime import platforms

    # pytorch_dlprim numbers the devices in its own way, so a change to any of them counts.
    drivers = sorted(map(_opencl_driver, platforms.devices()))
    return f"device {index} of {'; '.join(drivers)}" if drivers else None


def _opencl_driver(device: Any) -> str:
    return f"{device.name}, {device.platform.version}, driver {device.driver_version}"


_ASK: dict[str, Callable[[int], str | None]] = {
    "directml": _directml,
    "vulkan": _vulkan,
    "cuda": _cuda,
    "xpu": _xpu,
    "mps": _mps,
    "opencl": _opencl,
    "ocl": _ocl,
}
