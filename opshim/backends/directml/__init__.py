"""torch-directml, and asking whether it has an adapter.

With none, it crashes the process at its first use. On Linux even `is_available()` does so about
every other time, and anywhere the import takes torch's one slot for a backend. So the question goes
to another process, unless this is Windows and the import has been made.
"""

import sys
from functools import cache
from typing import Any

from opshim._base import processes
from opshim._base.errors import DeviceTimeoutError
from opshim._base.logs import ignoring
from opshim.backends.directml import dxcore
from opshim.backends.spec import BackendSpec

#: A first import of torch, which a virus scanner reads along with, can take over a minute.
_SECONDS = 180
_TILE_MIB = 64
_ASK = "import torch_directml as d; sys.exit(0 if d.is_available() else 'none is listed')"


class Spec(BackendSpec):
    module = "torch_directml"
    distribution = "torch-directml"
    device_type = "privateuseone"
    aliases = ("dml",)
    priority = 10
    tracker = "https://github.com/microsoft/DirectML/issues"
    device_code = "torch_directml.device()"
    needs = "a DirectX 12 GPU with a current driver"
    install_advice = (
        "For any DirectX 12 GPU: `pip install torch-directml`. It needs Python 3.12 or "
        "older and replaces torch with 2.4.1, so give it an environment of its own."
    )
    systems = ("windows", "microsoft")
    shares_cpu_generator = True
    functions = f"{__name__}.functions"

    def problem(self) -> str:
        why = adapter_problem()
        return why and f"torch-directml finds no usable DirectX 12 adapter ({why})"

    def is_available(self) -> bool:
        return has_adapter()

    def device(self, index: int | None) -> Any:
        return self.package.device(*(() if index is None else (index,)))

    def device_name(self) -> str:
        return self.package.device_name(self.package.default_device()) if has_adapter() else ""

    def driver(self, index: int) -> str:
        # Those of all adapters, as two may have one name.
        versions = sorted(adapter.driver for adapter in dxcore.adapters())
        return f"{self._name(index)}, drivers {', '.join(versions)}"

    def free_and_total_memory(self, index: int) -> tuple[int, int] | None:
        # torch-directml tells only an adapter's name. Namesakes are taken to be in DXCore's order.
        *earlier, name = map(self._name, range(index + 1))
        with ignoring(OSError, IndexError):
            adapter = [each for each in dxcore.adapters() if each.name == name][earlier.count(name)]
            return adapter.free_memory, adapter.total_memory
        return None

    def allocated_memory(self, index: int) -> int:
        # Each number is the filled share of one tile. Only an allocator that uses tiles gives any.
        tiles = getattr(self.package, "gpu_memory", None)
        return round(sum(tiles(index, _TILE_MIB)) * _TILE_MIB * 2**20) if tiles else 0

    def _name(self, index: int) -> str:
        return self.package.device_name(index).strip("\0 ")


@cache
def adapter_problem() -> str:
    """Why no adapter can be used. Empty if one can. Raises DeviceTimeoutError if nobody knows."""
    module = sys.modules.get("torch_directml")
    # A module without a spec is a substitute, which another process could not import.
    if module is not None and (sys.platform == "win32" or module.__spec__ is None):
        try:
            return "" if module.is_available() else "none is listed"
        except Exception as error:
            return str(error)
    status, last_line = processes.run(_ASK, seconds=_SECONDS)
    if status is None:
        raise DeviceTimeoutError(
            f"torch-directml did not start in {_SECONDS:g} s. The machine may only be busy: "
            "try again, or run `opshim doctor`"
        )
    return (last_line or f"exit status {status}") if status else ""


def has_adapter() -> bool:
    """For a process that has imported torch-directml."""
    return not adapter_problem()
