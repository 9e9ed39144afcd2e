"""The looks that may crash or hang. Each function runs in a child process, and returns JSON."""

import json
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

from opshim._base import patches
from opshim._base.errors import DeviceTimeoutError
from opshim.backends import registry

_log = logging.getLogger(__name__)


def torch_facts() -> dict[str, Any]:
    import torch

    from opshim.backends import live

    installed = {
        spec.name: {"module": module, "package": spec.distribution}
        for module, spec in registry.packages().items()
        if find_spec(module) is not None
    }
    known = {entry["module"] for entry in installed.values()}
    # Such a package is loaded by `import torch` itself, so if it is broken it breaks everything.
    automatic = {
        point.module.partition(".")[0] for point in metadata.entry_points(group="torch.backends")
    }
    installed |= {module: {"module": module, "package": module} for module in automatic - known}
    for entry in installed.values():
        entry["automatic"] = "yes" if entry["module"] in automatic else ""
    built = filter(live.is_built, registry.built_in())
    installed |= {name: {"module": "torch", "package": "torch"} for name in built}
    return {"version": str(torch.__version__), "backends": installed, "embeds": _can_emulate()}


def _can_emulate() -> bool:
    import opshim

    try:
        opshim.emulate("bare")
    except opshim.DeviceError as error:
        _log.debug("No device can be emulated: %s", error)
        return False
    return True


def backend_facts(name: str, module: str) -> dict[str, Any]:
    import torch

    import opshim
    from opshim.backends import live

    import_module(module)
    if name in registry.specs():
        device = opshim.device(name)
    else:
        device = next((found.device for found in live.present()), torch.device("cpu"))
    backend = live.backend_of(device)
    values = torch.tensor([1.0, 2.0])
    if not torch.equal(values.to(device).cpu(), values):
        raise RuntimeError("a tensor came back from the device changed")
    return {"device": backend.device_name, "kernels": len(backend.kernels())}


def opencl_facts() -> dict[str, Any]:
    from opshim.impls.opencl.runtime.platforms import Limits, devices, require_pyopencl

    require_pyopencl()
    described = [
        {
            "name": limits.name,
            "kind": "CPU" if limits.is_cpu else "GPU",
            "platform": limits.platform,
            "driver": limits.driver,
            "memory": limits.memory_bytes,
            "float64": limits.fp64,
        }
        for limits in map(Limits.of, devices())
    ]
    return {"devices": described}


def patch_facts(name: str = "") -> dict[str, Any]:
    import opshim
    from opshim.script.steering import steer

    device = opshim.device(name) if name else opshim.emulate("directml")
    changes: dict[str, list[str]] = {}
    with opshim.patch(report=False), ExitStack() as stack:
        steer(stack, device)
        for patch in patches.active():
            changes.setdefault(patch.source, []).append(patch.name)
    return {"device": name or "emulated DirectML", "changes": changes}


_PROBES: dict[str, Callable[..., dict[str, Any]]] = {
    "torch": torch_facts,
    "backend": backend_facts,
    "opencl": opencl_facts,
    "patches": patch_facts,
}


def main(path: str, probe: str, *args: str) -> None:
    """Answers in a file, because a driver may print anything."""
    try:
        answer = _PROBES[probe](*args)
    except Exception as error:
        kind = "" if type(error).__module__ == "opshim.errors" else f"{type(error).__name__}: "
        answer = {"problem": f"{kind}{error}"}
        if isinstance(error, DeviceTimeoutError):
            answer["timed_out"] = True
    with open(path, "w", encoding="utf-8") as file:
        json.dump(answer, file)
    os._exit(0)  # Some drivers crash or hang while they unload.
