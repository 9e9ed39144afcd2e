"""Exact arithmetic on a dtype that a device holds, but computes with in less precision.

A DirectML adapter that has float64 stores it exactly, yet `x + x` and even `x.clone()` come back
rounded to float32. Such tensors live on the device, and their arithmetic takes a round trip.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opshim._torch.arguments import tensors_in
from opshim._torch.dispatcher import IMPLICIT, Kernel, Kernels, has_kernel
from opshim._torch.ops import Op, lookup
from opshim._torch.schema import describe
from opshim.backends.faults import dtype_name
from opshim.routing import Gap
from opshim.training.stranded import Host

#: These only allocate, fill or gather, and were seen to keep every bit.
_EXACT = frozenset(
    {"empty", "empty_strided", "resize_", "_unsafe_view", "_local_scalar_dense", "_copy_from"}
    | {"_copy_from_and_resize", "_efficientzerotensor", "full", "fill_", "zero_", "ones_like"}
    | {"cat", "flip", "repeat", "index", "index_select", "_to_sparse"}
)


def install(stack: ExitStack, host: Host) -> None:
    """Guards on every kernel would slow every program, so they wait for the first such tensor."""
    kernels = Kernels()
    stack.callback(kernels.remove)
    for dtype in host.limits.storage_only:
        host.before_first[dtype] = partial(_guard_kernels, kernels, host, dtype)


def _guard_kernels(kernels: Kernels, host: Host, dtype: torch.dtype) -> None:
    backend = host.router.backend
    for name in backend.kernels():
        op = lookup(name)
        if op is None or name.partition("::")[2].partition(".")[0] in _EXACT:
            continue
        schema = describe(op)
        if not (schema.is_view or schema.is_inplace_view or has_kernel(name, IMPLICIT)):
            kernels.intercept(op, backend.key, partial(_serve, host, op, dtype))


def _serve(host: Host, op: Op, dtype: torch.dtype, native: Kernel, args: Any, kwargs: Any) -> Any:
    held = any(t.dtype is dtype and not t.is_cpu for t in tensors_in((*args, *kwargs.values())))
    if not held or (op is torch.ops.aten.copy_.default and _copies_exactly(*args[:2])):
        return native(*args, **kwargs)
    router = host.router
    if router.options.faults is False or router.options.forced_route(op) == "native":
        return native(*args, **kwargs)
    reason = f"the device computes {dtype_name(dtype)} in less precision"
    gap = Gap("wrong", reason, avoid=("native", "decomposition"))
    return router.serve(op, args, kwargs, gap)


def _copies_exactly(target: Tensor, source: Tensor) -> bool:
    if target.is_cpu or torch.float32 in (target.dtype, source.dtype):
        return True
    return source.is_cpu and target.is_contiguous()
