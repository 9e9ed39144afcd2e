"""How one backend differs from the others. A spec imports torch only inside its methods."""

import sys
from importlib import import_module
from typing import Any


class BackendSpec:
    """The defaults suit a backend that follows torch's conventions. Subclasses name the rest."""

    #: The module whose import brings the backend, and the distribution that holds it.
    module = ""
    distribution = ""
    #: The type of its `torch.device`. By default, the backend's name.
    device_type = ""
    aliases: tuple[str, ...] = ()
    #: `opshim.device()` tries installed backends from the lowest number up.
    priority = 100
    #: The Python expression for its device in a reproduction. By default, its type in quotes.
    device_code = ""
    #: For `opshim doctor`: what it needs, and how to get it where a word is in the system's name.
    needs = "its driver"
    install_advice = ""
    systems: tuple[str, ...] = ()
    #: The one maker whose GPUs it runs on, as OpenCL names it. Empty if it runs on any.
    maker = ""
    #: Where its maintainers take bug reports.
    tracker = ""
    #: Whether it draws its random numbers from the CPU's generator.
    shares_cpu_generator = False
    #: Whether gloo can carry its tensors between processes by itself.
    served_by_gloo = False
    #: Whether its tensors are OpenCL buffers, on which opshim's kernels can run.
    opencl_memory = False
    #: The ops that an estimate of its kernels adds to those that torch declares.
    undeclared_kernels: tuple[str, ...] = ()
    #: A module whose `__all__` the substitute for its package offers under `opshim run`.
    functions = ""

    def __init__(self, name: str) -> None:
        self.name = name
        self.distribution = self.distribution or self.module or name
        self.device_type = self.device_type or name

    @property
    def package(self) -> Any:
        """The backend's module, once that has been imported."""
        return sys.modules[self.module]

    def problem(self) -> str:
        """Why it must not be imported or used on this machine. Empty if it may."""
        return ""

    def is_available(self) -> bool:
        return getattr(import_module("torch"), self.device_type).is_available()

    def device(self, index: int | None) -> Any:
        """Its `torch.device`, or None if the device type and the index say it all."""
        return None

    def device_name(self) -> str:
        return getattr(import_module("torch"), self.device_type).get_device_name(0)

    def driver(self, index: int) -> str | None:
        """Text that changes with the device and its driver. None if the backend does not tell."""
        return None

    def free_and_total_memory(self, index: int) -> tuple[int, int] | None:
        """In bytes, for a backend that has no `mem_get_info`. None if nothing else tells."""
        return None

    def allocated_memory(self, index: int) -> int:
        """The bytes in its tensors, for a backend that has no `memory_allocated`."""
        return 0

    def switches(self) -> tuple[Any, ...]:
        """Its settings that choose a kernel or its precision, and may change at any call."""
        return ()
