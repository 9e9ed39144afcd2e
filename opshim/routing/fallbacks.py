"""Noticing a backend's kernel that quietly does its work on the CPU."""

from typing import Any

import torch

from opshim._torch.dispatcher import Kernel
from opshim.routing.gaps import Args, Gap, Kwargs
from opshim.routing.router import traced
from opshim.routing.state import state

#: Torch's C++ fallback and a kernel's own `.cpu()` both pass through this op.
COPY = torch.ops.aten._to_copy.default
_ASKED_FOR = frozenset(
    f"aten::{name}" for name in ("to", "_to_copy", "_to_cpu", "type_as", "copy_", "_foreach_copy_")
)
_FALLS_BACK = Gap("native", "the backend's own kernel falls back to the CPU")


def notice(native: Kernel, args: Args, kwargs: Kwargs) -> Any:
    """A handler for `COPY`. A copy to the CPU in the middle of another op is that op's doing."""
    result = native(*args, **kwargs)
    call = traced.call
    # One number is how a kernel reads a size or a flag.
    if call is None or call.op is COPY or not result.is_cpu or result.numel() < 2:
        return result
    if state.trial is not None:
        state.trial.obstacle = "one of its kernels falls back to the CPU"
    own_copy = state.serving and state.serving[-1][1] not in ("native", "decomposition", "backup")
    if not own_copy and call.op.name().partition(".")[0] not in _ASKED_FOR:
        calls = 0 if (call.op, "cpu") in call.gaps else 1
        call.router.record(call.op, args, {}, _FALLS_BACK, "cpu", 0.0, result.nbytes, calls)
    return result
