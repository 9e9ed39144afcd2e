"""`torch.Generator(device)` for a backend that has no generator of its own."""

from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch

from opshim._base.patches import around
from opshim._torch.dispatcher import Kernel, Kernels
from opshim._torch.ops import Op, lookup
from opshim._torch.schema import describe
from opshim.impls.host.generators import HostGenerator
from opshim.routing import Gap, Router
from opshim.routing.gaps import Args, Kwargs


def install(stack: ExitStack, router: Router) -> None:
    backend, kernels = router.backend, Kernels(stack)

    @cache
    def divert_random_ops() -> None:
        """A real backend's kernels may ignore a CPU generator, so they are not shown one."""
        for name in () if backend.is_embedded else backend.kernels():
            op = lookup(name)
            if op is not None and "generator" in describe(op).names:
                kernels.intercept(op, backend.key, partial(_divert, router, op))

    @around(stack, torch, "Generator")
    def construct(original: Any, device: Any = "cpu") -> torch.Generator:
        try:
            return original(device)
        except RuntimeError:
            if torch.device(device).type != backend.device_type:
                raise
        divert_random_ops()
        return HostGenerator.standing_for(torch.device(device))


def _divert(router: Router, op: Op, native: Kernel, args: Args, kwargs: Kwargs) -> Any:
    if isinstance(describe(op).get("generator", args, kwargs), HostGenerator):
        gap = Gap("failed", "the backend has no generator, so the CPU's draws the numbers", "cpu")
        return router.serve(op, args, kwargs, gap)
    return native(*args, **kwargs)
