"""Autocast's dispatch key for a backend that has not set it up."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from inspect import getclosurevars, isfunction
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from opshim._base.patches import record
from opshim._torch.dispatcher import has_fallback
from opshim._torch.ops import Op


def let_other_ops_through(stack: ExitStack, key: str) -> None:
    """Without this, each op that has no casting rule raises under autocast."""
    if not has_fallback(key):
        library = torch._C._dispatch_library("IMPL", "_", key)
        library.fallback_fallthrough()
        record(stack, f"dispatcher fallthrough on {key}", library.reset)


def excluding(key: str) -> Any:
    """A factory of contexts in which the dispatcher skips `key`."""
    return partial(torch._C._ExcludeDispatchKeyGuard, DispatchKeySet(getattr(DispatchKey, key)))


def outside_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a kernel that calls torch's ops, which the caller's autocast would cast a second time."""

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch._C._DisableAutocast():
            return function(*args, **kwargs)

    return run


def declared_dtype(op: Op) -> torch.dtype | None:
    """The dtype that a library has given `register_autocast` for its op, on CUDA or the CPU."""
    definition = torch._library.custom_ops.OPDEFS.get(op.name())
    for kind in ("CUDA", "CPU"):
        dtype = getattr(definition, f"_autocast_{kind.lower()}_dtype", None)
        rule = op.py_kernels.get(getattr(DispatchKey, f"Autocast{kind}"))
        if dtype is None and isfunction(rule):
            dtype = getclosurevars(rule).nonlocals.get("cast_inputs")
        if dtype is not None:
            return dtype
    return None
