"""Torch's experimental support for a device written in Python, and its traps."""

import ctypes
import re
from collections.abc import Callable
from functools import partial
from itertools import repeat, starmap
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import DeviceError
from opshim._base.patches import PERMANENT, record, replace
from opshim._torch.dispatcher import Kernels, cpu_kernel, private_device_type, registered

SUPPORTED = hasattr(torch._C, "_acc") and torch.__version__ >= "2.11"

#: Gives a tensor a storage, an offset, a size and strides, and touches no data.
point_at = cpu_kernel(torch.ops.aten.set_.source_Storage_storage_offset)
_for_good = Kernels()
storage_at = torch._C._construct_storage_from_data_pointer
#: A tensor over another's storage, given sizes, strides and a shift. It checks no bounds.
restrided = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]

# Once PrivateUse1 has a name, `getAccelerator()` is PrivateUse1 for good. Autograd then finds no
# stream for the nodes of any other accelerator, and asserts that it has one.
_NO_STREAM = re.compile(r"opt_\w+_stream\b.*INTERNAL ASSERT FAILED")
_ONE_ACCELERATOR = (
    "backward() cannot run on CUDA, XPU or MPS tensors here: torch's autograd serves one "
    "accelerator in a process, and that has been {0!r} since opshim opened it. Run this backward "
    "pass before {0!r} is opened, or in another process"
)


def slot_is_taken() -> bool:
    return private_device_type() != "privateuseone" or any(
        name.startswith("aten::") for name in registered("PrivateUse1")
    )


def tensor_over(storage: Any, dtype: torch.dtype, offset: int, size: Any, stride: Any) -> Tensor:
    """A device tensor over `storage`, which must be large enough: it cannot grow."""
    tensor = torch._C._acc.create_empty_tensor((), dtype)
    point_at(tensor, storage, offset, size, stride)
    return tensor


def copy_lazy_bits(source: Tensor, target: Tensor) -> Tensor:
    """Give `target` the conjugate and negative bits of `source`."""
    if source.is_conj():
        torch._C._set_conj(target, True)
    if source.is_neg():
        torch._C._set_neg(target, True)
    return target


class _Stash:
    """Takes the exception that is pending when torch calls the device guard, and keeps it.

    Torch calls the guard from destructors, where any Python exception aborts the process: one
    that backward has just raised, and Ctrl-C, which Python raises at its next bytecode. So the
    guard's method runs no bytecode. It is made of iterators that are written in C.
    """

    def __init__(self) -> None:
        self._slots = (ctypes.c_void_p * 3)()
        #: The addresses of each exception's type, value and traceback. All zero for none.
        self._taken: dict[bytes, Any] = {}
        #: Not empty from torch's look-up of the method until its call.
        self.busy: list[Any] = []

    def method_returning(self, value: Any) -> property:
        # Autograd calls it five times for each node, so it has as few links as will do.
        width = ctypes.sizeof(ctypes.c_void_p)
        places = tuple(ctypes.byref(self._slots, i * width) for i in range(3))
        fetch = ctypes.pythonapi["PyErr_Fetch"]
        fetch.restype = None
        fetched: Any = map({None: memoryview(self._slots)}.get, starmap(fetch, repeat(places)))
        kept = map(self._taken.setdefault, map(memoryview.tobytes, fetched), repeat(value))
        # Torch takes a bare builtin for its own method, and so for no override.
        method = partial(self.busy.pop)
        return property(partial(next, map({None: method}.get, map(self.busy.append, kept))))

    def pop(self) -> BaseException | None:
        """The exception that was taken last."""
        while self._taken:
            addresses = memoryview(self._taken.popitem()[0]).cast("P")
            try:
                ctypes.pythonapi["PyErr_Restore"](*map(ctypes.c_void_p, addresses))
            except BaseException as error:
                return error
        return None


_stash = _Stash()


def inside_guard() -> bool:
    """Whether torch is looking up the guard's method. It polls for signals, and must not raise."""
    return bool(_stash.busy)


class _Engine:
    """Autograd's engine, on the caller's thread, raising again what the device guard took.

    Python kernels gain nothing from a second thread. Without one, Ctrl-C reaches backward, no
    thread wants the GIL while the interpreter exits, and the device may be added after the
    process's first backward pass, when torch has already counted its devices.
    """

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return self._engine.run_backward(*args, **kwargs)
        except SystemError:
            error = _stash.pop()
            if error is None:
                raise
        except RuntimeError as failure:
            if not _NO_STREAM.search(str(failure)):
                raise
            raise DeviceError(_ONE_ACCELERATOR.format(private_device_type())) from failure
        raise error


def claim_slot(name: str, module: Any) -> None:
    """Make this process's PrivateUse1 device a Python one called `name`, for good."""
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    class Guard(torch._C._acc.DeviceGuard):
        type_ = _stash.method_returning(torch._C._autograd.DeviceType.PrivateUse1)

    _setup_privateuseone_for_python_backend(name, module, device_guard=Guard())
    record(PERMANENT, f"the PrivateUse1 device, as {name}")
    # Torch would resolve a lazy view before the copy, by a copy, until the stack overflows.
    for key in ("Conjugate", "Negative"):
        _for_good.register("aten::_copy_from", key, torch.library.fallthrough_kernel)
    variable: Any = torch.autograd.Variable
    replace(PERMANENT, variable, "_execution_engine", _Engine(variable._execution_engine))
    # `torch.accelerator` would ask the guard and the allocator, which can do neither.
    replace(PERMANENT, torch._C, "_accelerator_synchronizeDevice", module.synchronize)
    replace(PERMANENT, torch._C, "_accelerator_isAllocatorInitialized", lambda: False)


def allocate_storages(
    device: torch.device, new: Callable[[int], Any], resize: Callable[[Any, int], None]
) -> None:
    """Serve what torch would ask of the device's allocator. It has none, and torch would crash."""
    base: Any = torch._C.StorageBase

    def construct(cls: type, *args: Any, **kwargs: Any) -> Any:
        wanted = kwargs.get("device")
        if wanted is None or torch.device(wanted).type != device.type:
            return base.__new__(cls, *args, **kwargs)
        if torch.device(wanted).index:
            raise RuntimeError(f"there is no {wanted}: this process has only {device}")
        size = args[0] if args else kwargs.get("size", 0)
        if isinstance(size, int):
            return new(size)
        values = base.__new__(cls, size)
        return new(values.nbytes()).copy_(values)

    def resize_(self: Any, size: int) -> Any:
        if self.device.type != device.type:
            return base.resize_(self, size)
        resize(self, size)
        return self

    def through_host(name: str, *, writes: bool) -> Callable[..., Any]:
        def method(self: Any, *args: Any) -> Any:
            if self.device.type != device.type:
                return getattr(base, name)(self, *args)
            getattr(host := self.cpu(), name)(*args)
            return self.copy_(host) if writes else None

        return method

    serve = partial(replace, PERMANENT, torch.UntypedStorage)
    serve("__new__", construct)
    serve("resize_", resize_)
    serve("new", lambda self: new(0) if self.device.type == device.type else base.new(self))
    # These would follow the data pointer, which need not be an address.
    for name in ("_write_file", "_set_from_file", "_byteswap"):
        serve(name, through_host(name, writes=name != "_write_file"))
