"""Make PyTorch models train on backends whose kernels are missing, fail or lie."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from opshim._base.errors import DeviceError, InputError, OpshimError, UnsupportedOpError
from opshim._base.package import __version__ as __version__

if TYPE_CHECKING:
    from opshim.devices.discovery import device
    from opshim.devices.emulated import emulate
    from opshim.impls.custom import register
    from opshim.report import Report
    from opshim.script.steering import redirect
    from opshim.session.auditing import audit
    from opshim.session.patching import Session, patch

# Silent unless the program sets up logging.
logging.getLogger(__name__).addHandler(logging.NullHandler())

__all__ = [
    "DeviceError",
    "InputError",
    "OpshimError",
    "Report",
    "Session",
    "UnsupportedOpError",
    "audit",
    "device",
    "emulate",
    "patch",
    "redirect",
    "register",
]

# Imported on first use, so that `import opshim` and `opshim --help` do not load torch.
_HOMES = {
    "Report": "opshim.report",
    "Session": "opshim.session.patching",
    "audit": "opshim.session.auditing",
    "device": "opshim.devices.discovery",
    "emulate": "opshim.devices.emulated",
    "load_ipython_extension": "opshim.script.notebook",
    "patch": "opshim.session.patching",
    "redirect": "opshim.script.steering",
    "register": "opshim.impls.custom",
    "unload_ipython_extension": "opshim.script.notebook",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'opshim' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
