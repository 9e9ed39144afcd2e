"""Finds the machine's OpenCL devices, chooses one, and says what it can do."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import Any

from opshim._base.errors import DeviceError

FORKED = (
    "OpenCL cannot be used in a process that was forked after it had started. Keep a Dataset's "
    'tensors on the CPU, or start the process with multiprocessing\'s "spawn" method'
)
NO_RUNTIME = (
    "no OpenCL device was found: install the GPU's driver, or `pip install opshim[pocl]` "
    "to run OpenCL on the CPU"
)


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
    compute_units: int
    memory_bytes: int
    argument_bytes: int

    @classmethod
    def of(cls, device: Any) -> Limits:
        is_cpu = not is_gpu(device)
        max_group = min(device.max_work_group_size, device.max_work_item_sizes[0])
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
            compute_units=device.max_compute_units,
            memory_bytes=device.global_mem_size,
            argument_bytes=device.max_parameter_size,
        )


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
    """Every OpenCL device, in the order of `opencl:N`: discrete GPUs, other GPUs, the rest."""
    try:
        import pyopencl as cl
    except (ImportError, OSError):
        return []
    found: list[Any] = []
    if _first_process() != os.getpid():
        return found
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return []
    for platform in platforms:
        try:
            found += [d for d in platform.get_devices() if d.available and d.compiler_available]
        except cl.Error:  # a driver left behind by a card that is gone
            continue
    return sorted(found, key=_rank)


def _rank(device: Any) -> tuple[bool, bool, bool]:
    # Windows lists each GPU again through Direct3D, which is slower than the vendor's driver.
    layered = "OpenCLOn12" in device.platform.name
    return not is_gpu(device), layered, bool(getattr(device, "host_unified_memory", False))


def choose(index: int | None) -> Any:
    """The device with this index; without one, PYOPENCL_CTX's, or else the first."""
    found = devices()
    if not found:
        raise DeviceError(NO_RUNTIME if _first_process() == os.getpid() else FORKED)
    listing = ", ".join(f"opencl:{i} ({d.name.strip()})" for i, d in enumerate(found))
    if index is not None:
        if not 0 <= index < len(found):
            raise DeviceError(f"there is no opencl:{index}; this machine has {listing}")
        return found[index]
    wanted = os.environ.get("PYOPENCL_CTX")
    if not wanted:
        return found[0]
    import pyopencl as cl

    try:
        return cl.choose_devices(interactive=False, answers=wanted.split(":"))[0]
    except (cl.Error, RuntimeError, IndexError, ValueError) as error:
        raise DeviceError(
            f"PYOPENCL_CTX={wanted!r} names no device ({error}); this machine has {listing}"
        ) from error


def drivers() -> list[str]:
    """Each device's name with the versions of its platform and driver. Empty without OpenCL."""
    return [f"{d.name}, {d.platform.version}, driver {d.driver_version}" for d in devices()]


def has_gpu() -> bool:
    return any(map(is_gpu, devices()))
