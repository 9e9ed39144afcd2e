"""`flex_attention` on a device that is not on torch's list for it."""

from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from torch import Tensor

from opshim._base.patches import around
from opshim._torch.imports import on_import


def run_unfused(stack: ExitStack, device_type: str) -> None:
    """Serve it with torch's reference version, which is made of plain, differentiable ops."""

    def validate(original: Callable[..., None], query: Tensor, *others: Tensor) -> None:
        if query.device.type != device_type:
            original(query, *others)

    def attend(original: Callable[..., Any], op: Any, query: Tensor, *a: Any, **k: Any) -> Any:
        # Tracing passes subclasses, and wants the op itself.
        if query.device.type != device_type or hasattr(query, "fake_mode"):
            return original(op, query, *a, **k)
        reference = import_module("torch._higher_order_ops.flex_attention").math_attention
        return reference(query, *a, **k)

    def wrap(module: Any) -> None:
        around(stack, module, "_validate_device")(validate)
        around(stack, type(module.flex_attention_hop), "__call__")(attend)

    on_import(stack, ["torch.nn.attention.flex_attention"], wrap)
