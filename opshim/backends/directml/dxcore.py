"""What DXCore says of the adapters: their names, their drivers' versions and their memory."""

import ctypes
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple
from uuid import UUID

# From dxcore_interface.h: three interfaces, and the attribute of the adapters that run DirectML.
_FACTORY = UUID("78ee5945-c36e-4b13-a669-005dd11c0f06").bytes_le
_LIST = UUID("526c7776-40e9-459b-b711-f32ad76dfc28").bytes_le
_ADAPTER = UUID("f0db4c7f-fe5a-42a2-bd62-f2a6cf6fc83e").bytes_le
_CORE_COMPUTE = UUID("248e2800-a793-4724-abaa-23a6de1be090").bytes_le
# Members of DXCoreAdapterProperty, and one of DXCoreAdapterState.
_DRIVER_VERSION, _DESCRIPTION, _DEDICATED_MEMORY, _SHARED_MEMORY, _IS_INTEGRATED = 1, 2, 7, 9, 12
_MEMORY_BUDGET = 1


class Adapter(NamedTuple):
    name: str
    driver: str
    #: In bytes: the video memory, and for an integrated GPU its share of the computer's too.
    total_memory: int
    #: What Windows lets this process have beside the others, less what it has taken.
    free_memory: int


def adapters() -> list[Adapter]:
    """Raises OSError if DXCore is absent, or lists none."""
    dxcore = ctypes.CDLL("dxcore.dll" if sys.platform == "win32" else "libdxcore.so")
    with ExitStack() as stack:

        def made(create: Callable[..., int], *args: Any) -> ctypes.c_void_p:
            interface = ctypes.c_void_p()
            _succeed(create(*args, ctypes.byref(interface)))
            stack.callback(_method(interface, 2))  # Release
            return interface

        factory = made(dxcore.DXCoreCreateAdapterFactory, _FACTORY)
        listed = made(_method(factory, 3), 1, _CORE_COMPUTE, _LIST)  # CreateAdapterList
        numbers = range(_method(listed, 4)())  # GetAdapterCount
        found = [_describe(made(_method(listed, 3), n, _ADAPTER)) for n in numbers]  # GetAdapter
    if not found:
        raise OSError("DXCore lists no adapter")
    return found


def _describe(adapter: ctypes.c_void_p) -> Adapter:
    def number(which: int) -> int:
        return int.from_bytes(_property(adapter, which), "little")

    name = _property(adapter, _DESCRIPTION).decode(errors="replace").strip("\0 ")
    driver = ".".join(str(number(_DRIVER_VERSION) >> shift & 0xFFFF) for shift in (48, 32, 16, 0))
    total = number(_DEDICATED_MEMORY) + (number(_SHARED_MEMORY) if number(_IS_INTEGRATED) else 0)
    # Zeros ask about the first node's local memory. The answer begins with the budget and the use.
    where, budget = (ctypes.c_uint32 * 2)(), (ctypes.c_uint64 * 4)()
    sized = [part for each in (where, budget) for part in (_size_of(each), each)]
    _succeed(_method(adapter, 9)(_MEMORY_BUDGET, *sized))  # QueryState
    total = total or budget[0]  # A software adapter has no memory of its own.
    return Adapter(name, driver, total, max(min(budget[0], total) - budget[1], 0))


def _property(adapter: ctypes.c_void_p, which: int) -> bytes:
    size = ctypes.c_size_t()
    _succeed(_method(adapter, 7)(which, ctypes.byref(size)))  # GetPropertySize
    value = ctypes.create_string_buffer(size.value)
    _succeed(_method(adapter, 6)(which, size, value))  # GetProperty
    return value.raw


def _size_of(array: Any) -> ctypes.c_size_t:
    return ctypes.c_size_t(ctypes.sizeof(array))


def _method(interface: ctypes.c_void_p, slot: int) -> Callable[..., int]:
    """A COM object's method, by its place in the object's table."""
    table = ctypes.cast(interface, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
    function = ctypes.CFUNCTYPE(ctypes.c_int32)(table[slot])
    return lambda *args: function(interface, *args)


def _succeed(status: int) -> None:
    if status:
        raise OSError(f"the driver answered with status {status}")
