"""What a backend in this process has, read from the dispatcher."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import metadata
from typing import Any

import torch

from opshim._base.errors import DeviceError, raise_if_signalled
from opshim._torch import dispatcher
from opshim._torch.dispatcher import DELEGATING, EXPLICIT, IMPLICIT, has_kernel, registered
from opshim._torch.functional import functional_of
from opshim._torch.ops import Op, all_op_names, overloads
from opshim._torch.schema import describe
from opshim.backends import registry
from opshim.backends.profile import Profile, load_profile, shipped_profiles

_log = logging.getLogger(__name__)

# Torch gives these a composite kernel that only raises, to be overridden by out-of-tree backends.
_PLACEHOLDERS = frozenset(
    {"aten::convolution_overrideable", "aten::convolution_backward_overrideable"}
)
# Every route is built on these, so none can stand in for them.
FOUNDATIONS = frozenset({"aten::empty.memory_format", "aten::empty_strided", "aten::_copy_from"})


@dataclass(eq=False)
class Backend:
    name: str
    device_type: str
    #: The dispatch key of its dense tensors.
    key: str
    version: str = ""
    #: The shipped profile of this backend, or the one being emulated: the source of known faults.
    profile: Profile | None = None
    emulated: bool = False
    #: The route of its own kernels, as reports name it.
    native_route: str = "native"
    name_device: Callable[[], str] = str

    def __post_init__(self) -> None:
        self.spec = registry.spec_of(self.name)
        #: opshim's own stand-ins, which are in the dispatcher but are not the backend's.
        self.filled: set[str] = set()
        self._is_patched = False
        self._kernels = registered(self.key)
        self._autograd_kernels = registered("Autograd" + self.key)

    @property
    def device(self) -> torch.device:
        return torch.device(self.device_type, 0)

    @property
    def device_name(self) -> str:
        try:
            return str(self.name_device()).strip("\0 ")
        except Exception as error:  # A report is worth having even if the driver gives no name.
            raise_if_signalled(error)
            _log.debug("%s does not name its device", self.name, exc_info=True)
            return ""

    @property
    def is_embedded(self) -> bool:
        return self.emulated or self.native_route == "opencl"

    @contextmanager
    def patched(self) -> Iterator[None]:
        """Keep to the present table while opshim's own kernels are in the dispatcher."""
        self._kernels = registered(self.key)
        self._autograd_kernels = registered("Autograd" + self.key)
        self._is_patched = True
        try:
            yield
        finally:
            self._is_patched = False
            self.filled.clear()

    def kernels(self) -> frozenset[str]:
        """The names of the ops that the backend itself has a kernel for."""
        if self.emulated and self.profile is not None:
            return self.profile.kernels
        if not self._is_patched:
            self._kernels = registered(self.key)
        return _without_collectives(self._kernels)

    def autograd_kernels(self) -> frozenset[str]:
        if not self._is_patched:
            self._autograd_kernels = registered("Autograd" + self.key)
        return self._autograd_kernels

    def has_fallback(self) -> bool:
        return dispatcher.has_fallback(self.key)

    def kernel_of(self, op: Op) -> Op:
        """The op whose kernel does the work: `add.out` for `add.Tensor`, on most backends."""
        if op.name() in self._kernels or op.name() in self._autograd_kernels:
            return op
        return delegate_of(op) or op

    def callable_form(self, op: Op) -> Op:
        """The op, or its functional form if Python must not call the kernel or stand before it.

        DirectML's kernels with several `out=` tensors return references to their own locals.
        """
        dangles = self.profile and self.profile.loses_writes and not self.emulated
        return (functional_of(op) or op) if dangles and len(describe(op).outs) > 1 else op

    def is_missing(self, op: Op) -> bool:
        """Whether calling this very op finds no kernel. Its parts may be missing in any case."""
        name = op.name()
        if name in self.filled:
            return True
        if has_kernel(name, self.key) or name in FOUNDATIONS:
            return False
        keys = (EXPLICIT, DELEGATING, IMPLICIT)
        return name in _PLACEHOLDERS or not any(has_kernel(name, key) for key in keys)

    def missing(self) -> list[str]:
        """The names of all ops that have no kernel here and that a route could serve."""
        served = registered(self.key) - self.filled | FOUNDATIONS
        served |= (registered(EXPLICIT) | registered(DELEGATING) | registered(IMPLICIT)) - (
            _PLACEHOLDERS
        )
        on_cpu = registered("CPU")
        return [
            name
            for name in all_op_names()
            if name not in served and (name.startswith("aten::") or name in on_cpu)
        ]

    def describe(self) -> dict[str, Any]:
        """The `backend` object of a report."""
        return {
            "name": self.name,
            "emulated": self.emulated,
            "version": self.version,
            "device": self.device_name,
        }


@lru_cache(maxsize=4)
def _without_collectives(names: frozenset[str]) -> frozenset[str]:
    return frozenset(name for name in names if not name.startswith("c10d::"))


@cache
def delegate_of(op: Op) -> Op | None:
    """The `out=` op that a structured op allocates for and calls.

    Torch generates a kernel on one key for exactly these ops, so its YAML need not be parsed.
    """
    if not has_kernel(op.name(), DELEGATING) or describe(op).outs:
        return None
    functional = functional_of(op) or op
    for other in overloads(functional.name().partition(".")[0]):
        if describe(other).outs and functional_of(other) is functional:
            return None if has_kernel(other.name(), EXPLICIT) else other
    return None


_backends: dict[str, Backend] = {}
#: Called with each backend that appears or changes, so that an open patch can follow.
listeners: list[Callable[[], None]] = []


def announce(backend: Backend) -> None:
    """Make known an embedded device, or its new profile."""
    _backends[backend.device_type] = backend
    notify()


def withdraw(device_type: str) -> None:
    """Forget an embedded device's backend, before its kernels change."""
    _backends.pop(device_type, None)
    _withdrawn.add(device_type)
    try:
        notify()
    finally:
        _withdrawn.discard(device_type)


_withdrawn: set[str] = set()


def notify() -> None:
    for listener in list(listeners):
        listener()


def present() -> list[Backend]:
    """The accelerators that this process can use now. Starts none of them."""
    types = [name for name in registry.built_in() if is_available(name)]
    private = dispatcher.private_device_type()
    if private in _backends or has_kernel("aten::empty.memory_format", "PrivateUse1"):
        types.insert(0, private)
    return [backend_of(name) for name in types if name not in _withdrawn]


def is_built(name: str) -> bool:
    """Whether this build of torch has one of torch's own accelerators."""
    return has_kernel("aten::empty.memory_format", name.upper())


def is_available(name: str) -> bool:
    """Whether one of torch's own accelerators is usable, whatever `opshim run` tells a script."""
    return is_built(name) and bool(registry.spec_of(name).is_available())


def backend_of(device: torch.device | str) -> Backend:
    device_type = torch.device(device).type
    if device_type not in _backends:
        if device_type in ("cpu", "meta"):
            raise DeviceError(f"{device_type} is not an accelerator, so it has no gaps to fill")
        _backends[device_type] = _read(device_type)
    return _backends[device_type]


def _read(device_type: str) -> Backend:
    # DirectML leaves the device type unnamed. A substitute module of that name has no kernels.
    loaded = (
        spec
        for module, spec in registry.packages().items()
        if module in sys.modules and device_type in (spec.device_type, "privateuseone")
    )
    spec = next(loaded, registry.spec_of(device_type))
    try:
        version = metadata.version(spec.distribution)
    except metadata.PackageNotFoundError:
        version = str(getattr(sys.modules.get(spec.module), "__version__", ""))
    profile = load_profile(spec.name) if spec.name in shipped_profiles() else None
    key = dispatcher.key_of(device_type)
    return Backend(spec.name, device_type, key, version, profile, name_device=spec.device_name)
