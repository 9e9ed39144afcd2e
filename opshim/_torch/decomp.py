"""torch's own decomposition tables, made fit to run eagerly on a device."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _PrimsAsAten(TorchFunctionMode):
    """Runs each `prims` op as the aten call that it stands for.

    Dispatching a prim imports dynamo, which takes longer than importing torch, and then runs the
    prim's shape function in Python on every call.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if isinstance(func, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
            func = vars(func).get("impl_aten", func)
        return func(*args, **(kwargs or {}))


def torch_decomposition(op: torch._ops.OpOverload) -> Callable[..., Any] | None:
    """torch's decomposition of the op, if it has one."""
    from torch._decomp import decomposition_table

    function = decomposition_table.get(op)
    if function is None:
        return None

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch._C._EnableTorchFunction(), _PrimsAsAten():
            return function(*args, **kwargs)

    run.__name__ = run.__qualname__ = f"torch's {op.name()}"
    return run
