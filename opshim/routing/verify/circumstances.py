"""What a verdict depends on besides the call itself. It holds only while all this is the same."""

import hashlib
import logging
import os
import platform
import time
from functools import cache
from typing import Any

import torch

from opshim._base.errors import raise_if_signalled
from opshim._base.package import FOLDER, __version__
from opshim.backends.live import Backend
from opshim.backends.registry import spec_of
from opshim.routing import Router

_log = logging.getLogger(__name__)

# The variables that choose among kernels, or among their precisions.
_VARIABLES = (
    *("OPSHIM_OPENCL_", "PYTORCH_MPS_", "PYTORCH_ENABLE_MPS_"),
    *("NVIDIA_TF32_", "TORCH_ALLOW_TF32_"),
)


def setup_of(router: Router, index: int) -> str:
    """All that stays the same for as long as a patch is open."""
    backend, options = router.backend, router.options
    # A driver that cannot be asked may have been updated, so its verdicts end with the month.
    driver = driver_of(backend, index) or (index, platform.version(), time.strftime("%Y-%m"))
    rules = [*router.rules.values(), *router.slow.values()]
    parts = (
        (backend.name, backend.version, backend.emulated, backend.device_name, driver),
        sorted(name for name in backend.kernels() if name.startswith("aten::")),
        (str(torch.__version__), torch.version.git_version, __version__, _source_digest()),
        (sorted(options.routes), sorted(options.force.items()), options.float64, options.faults),
        sorted({repr(rule) for found in rules for rule, _ in found}),
        sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES)),
    )
    return repr(parts)


@cache
def driver_of(backend: Backend, index: int) -> str | None:
    """Text that changes with the device and with its driver. None if the backend does not tell."""
    if backend.emulated:
        return repr(backend.profile and backend.profile.to_dict())
    try:
        if not backend.spec.opencl_memory:
            return backend.spec.driver(index)
        from opshim.impls.opencl.runtime.platforms import drivers

        # A backend numbers the devices in its own way, so a change to any of them counts.
        found = "; ".join(sorted(drivers()))
        return f"device {index} of {found}" if found else None
    except Exception as error:  # Each library fails in its own way, and training needs none.
        raise_if_signalled(error)
        _log.debug("%s does not name its driver", backend.name, exc_info=True)
        return None


@cache
def _source_digest() -> str:
    """An installation from a checkout changes its routes without changing its version."""
    digest = hashlib.sha256()
    for path in sorted(FOLDER.rglob("*")):
        if path.suffix in (".py", ".cl") and path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()


def switches(device_type: str) -> tuple[Any, ...]:
    """The settings of torch that choose a kernel or its precision, and may change at any call."""
    backends: Any = torch.backends
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    # The older switches raise once a program has used the newer ones.
    has_newer = hasattr(cudnn, "conv")
    found: tuple[Any, ...] = (
        matmul.fp32_precision if has_newer else torch.get_float32_matmul_precision(),
        (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) if has_newer else cudnn.allow_tf32,
        torch.get_default_dtype(),
        torch.is_inference_mode_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.amp.is_autocast_available(device_type)
        and torch.is_autocast_enabled(device_type)
        and torch.get_autocast_dtype(device_type),
    )
    return found + spec_of(device_type).switches()
