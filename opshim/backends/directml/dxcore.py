"""The versions of the DirectX drivers, from DXCore."""

import ctypes
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from uuid import UUID

# From dxcore_interface.h: three interfaces, the attribute of the adapters that can run DirectML,
# and the property that holds a driver's version.
_FACTORY = UUID("78ee5945-c36e-4b13-a669-005dd11c0f06").bytes_le
_LIST = UUID("526c7776-40e9-459b-b711-f32ad76dfc28").bytes_le
_ADAPTER = UUID("f0db4c7f-fe5a-42a2-bd62-f2a6cf6fc83e").bytes_le
_CORE_COMPUTE = UUID("248e2800-a793-4724-abaa-23a6de1be090").bytes_le
_DRIVER_VERSION = 1


def driver_versions() -> list[str]:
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
