"""Finds the machine's OpenCL devices, chooses one, and says what it can do."""

from __future__ import annotations

import functools
import logging
import os
import re
import shutil
import sys
from dataclasses import dataclass
from typing import Any

from opshim._base import processes
from opshim._base.errors import DeviceError
from opshim.impls.opencl.runtime.vendors import OTHER, Family, family_of

_log = logging.getLogger(__name__)
FORKED = (
    "OpenCL cannot be used in a process that was forked after it had started. Keep a Dataset's "
    'tensors on the CPU, or start the process with multiprocessing\'s "spawn" method'
)
NO_RUNTIME = (
    "no OpenCL device was found: install the GPU's driver, or `pip install opshim[pocl]` "
    "to run OpenCL on the CPU"
)
_TRIAL = """
import pyopencl as cl
context = cl.Context([cl.get_platforms()[int(sys.argv[1])].get_devices()[0]])
queue = cl.CommandQueue(context)
program = cl.Program(context, f"__kernel void k{sys.argv[2]}() {{}}").build()
program.all_kernels()[0](queue, (1,), None)
queue.finish()
"""


@dataclass(frozen=True)
class Limits:
    """What a kernel's author must know about the device."""

    name: str
    vendor: str
    driver: str
    platform: str
    is_cpu: bool
    fp64: bool
    max_group: int
    group: int
    local_bytes: int
    compute_units: int  # cores, each with a local memory of its own
    memory_bytes: int
    buffer_bytes: int
    argument_bytes: int
    family: Family

    @classmethod
    def of(cls, device: Any) -> Limits:
        is_cpu = not is_gpu(device)
        max_group = min(device.max_work_group_size, device.max_work_item_sizes[0])
        names = device.platform.name.strip(), device.vendor.strip(), device.name.strip()
        family = OTHER if is_cpu else family_of(*names, frozenset(device.extensions.split()))
        memory = device.global_mem_size
        return cls(
            name=device.name.strip(),
            vendor=device.vendor.strip(),
            driver=device.driver_version.strip(),
            platform=device.platform.name.strip(),
            is_cpu=is_cpu,
            fp64="cl_khr_fp64" in device.extensions.split(),
            max_group=max_group,
            group=min(64 if is_cpu else 256, 1 << (max_group.bit_length() - 1)),
            local_bytes=device.local_mem_size,
            compute_units=-(-device.max_compute_units // family.units_per_core),
            memory_bytes=memory,
            buffer_bytes=device.max_mem_alloc_size if family.limits_buffers else memory,
            argument_bytes=device.max_parameter_size,
            family=family,
        )

    @property
    def longest_loop(self) -> int:
        """The most steps that one launch may ask of a work-item. Nothing resets a CPU."""
        return sys.maxsize if self.is_cpu else self.family.longest_loop


def is_gpu(device: Any) -> bool:
    import pyopencl as cl

    # A simulator claims every type at once.
    return bool(device.type & cl.device_type.GPU) and not device.type & cl.device_type.CPU


@functools.cache
def _first_process() -> int:
    """The process that loaded the drivers. A forked child inherits the answer."""
    return os.getpid()


def require_pyopencl() -> None:
    """Raises the reason why pyopencl does not load, which `devices` hides."""
    import pyopencl  # noqa: F401


def devices() -> list[Any]:
    """Every usable device, in the order of `opencl:N`: discrete GPUs, other GPUs, the rest."""
    return [device for device in _listed() if not _is_too_old(device)]


def _is_too_old(device: Any) -> bool:
    return bool(re.match(r"OpenCL 1\.[01]\b", device.version))


def _listed() -> list[Any]:
    try:
        import pyopencl as cl
    except (ImportError, OSError):
        _log.debug("pyopencl does not load", exc_info=True)
        return []
    found: list[Any] = []
    if _first_process() != os.getpid():
        return found
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        _log.debug("OpenCL lists no platform: %s", error)
        return []
    for platform in platforms:
        try:
            found += [d for d in platform.get_devices() if d.available and d.compiler_available]
        except cl.Error as error:  # a driver left behind by a card that is gone
            _log.debug("An OpenCL platform lists no device: %s", error)
    return sorted(found, key=_rank)


def _rank(device: Any) -> tuple[bool, bool, bool]:
    integrated = bool(getattr(device, "host_unified_memory", False))
    return not is_gpu(device), _is_layered(device), integrated


def _is_layered(device: Any) -> bool:
    """Windows lists each GPU again through Direct3D, which is slower than the vendor's driver."""
    return "OpenCLOn12" in device.platform.name


def choose(index: int | None) -> Any:
    """The device with this index; without one, PYOPENCL_CTX's, this rank's, or the first."""
    device = _find(index)
    if _is_too_old(device):
        raise DeviceError(
            f"the driver of {device.name.strip()} ({device.platform.name}) has only "
            f"{device.version.strip()}, and opshim needs OpenCL 1.2: install the maker's driver, "
            "or turn on Mesa's rusticl with RUSTICL_ENABLE"
        )
    if device.platform.name == "Portable Computing Language" and not is_gpu(device):
        _require_linker(device.platform)
    return device


def _find(index: int | None) -> Any:
    found = devices()
    if not found:
        if old := _listed():
            return old[0]
        raise DeviceError(NO_RUNTIME if _first_process() == os.getpid() else FORKED)
    listing = ", ".join(f"opencl:{i} ({d.name.strip()})" for i, d in enumerate(found))
    if index is not None:
        if not 0 <= index < len(found):
            raise DeviceError(f"there is no opencl:{index}; this machine has {listing}")
        return found[index]
    wanted = os.environ.get("PYOPENCL_CTX")
    if not wanted:
        rank, gpus = os.environ.get("LOCAL_RANK", ""), _distinct_gpus(found)
        return gpus[int(rank) % len(gpus)] if gpus and rank.isdecimal() else found[0]
    import pyopencl as cl

    try:
        return cl.choose_devices(interactive=False, answers=wanted.split(":"))[0]
    except (cl.Error, RuntimeError, IndexError, ValueError) as error:
        raise DeviceError(
            f"PYOPENCL_CTX={wanted!r} names no device ({error}); this machine has {listing}"
        ) from error


def _distinct_gpus(found: list[Any]) -> list[Any]:
    """Each GPU once, though several drivers may list it: the first driver of a maker counts."""
    gpus = list(filter(is_gpu, found))
    gpus = [device for device in gpus if not _is_layered(device)] or gpus
    drivers = {device.vendor_id: device.platform for device in reversed(gpus)}
    return [device for device in gpus if device.platform == drivers[device.vendor_id]]


@functools.cache
def _require_linker(platform: Any) -> None:
    """PoCL links each kernel with `ld`, and ends the process if it finds none."""
    if sys.platform == "win32" or shutil.which("ld"):
        return
    import pyopencl as cl

    # Some builds bring their own. The kernel gets a new name, so that no cache holds it.
    number = cl.get_platforms().index(platform)
    status, said = processes.run(_TRIAL, number, os.urandom(8).hex(), seconds=60)
    if status:
        raise DeviceError(
            f"PoCL cannot link its kernels, because there is no `ld`: install binutils ({said})"
        )


def drivers() -> list[str]:
    """Each device's name with the versions of its platform and driver. Empty without OpenCL."""
    return [f"{d.name}, {d.platform.version}, driver {d.driver_version}" for d in devices()]


def has_gpu() -> bool:
    return any(map(is_gpu, devices()))
