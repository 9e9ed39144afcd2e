"""Operators by name. A name is what the dispatcher prints: `aten::mm`, `aten::amax.out`."""

from collections.abc import Callable
from contextlib import ExitStack
from difflib import get_close_matches
from typing import Any

import torch
from torch._ops import OpOverload as Op

from opshim._base.errors import InputError, raise_if_signalled
from opshim._base.patches import around


def all_op_names() -> list[str]:
    return torch._C._dispatch_get_all_op_names()


def qualified(name: str) -> str:
    """`mm` and `aten.mm` as `aten::mm`."""
    if "::" in name:
        return name
    return "aten::" + name.removeprefix("torch.ops.").removeprefix("aten.")


def direct(op: Op) -> Callable[..., Any]:
    """The op as a function, without the Python frame that calling the op itself costs."""
    return op._op if type(op) is Op else op


def _packet(name: str) -> Any:
    namespace, _, base = name.partition("::")
    try:
        packet = getattr(getattr(torch.ops, namespace), base)
    except (AttributeError, RuntimeError) as error:
        raise_if_signalled(error)
        return None
    return packet if isinstance(packet, torch._ops.OpOverloadPacket) else None


def lookup(name: str) -> Op | None:
    """The op of exactly this name, or None if this torch's dispatcher does not have it."""
    base, _, overload = name.partition(".")
    op = getattr(_packet(base), overload or "default", None)
    # TorchScript's builtins (`aten::add.int`) have schemas but never reach the dispatcher.
    return op if isinstance(op, Op) and torch._C._dispatch_has_kernel(op.name()) else None


def overloads(name: str) -> list[Op]:
    """Every op that a name covers: all of its overloads, unless it names one."""
    if "." in name:
        names = [name]  # `lookup` takes `.default` for the nameless overload.
    else:
        packet = _packet(name)
        names = [f"{name}.{overload}" for overload in packet.overloads()] if packet else []
    return [op for op in map(lookup, names) if op is not None]


def watch_new_ops(callback: Callable[[Op], None]) -> ExitStack:
    """Call back for each op outside aten that Python first looks up, or gives a kernel.

    The dispatcher tells Python nothing when a library is loaded, but no op can be called from
    Python before it has been looked up. Closing the returned stack ends it.
    """
    stack = ExitStack()

    def announce(name: str) -> None:
        for op in () if name.startswith("aten::") else overloads(name):
            callback(op)

    @around(stack, torch._ops._OpNamespace, "__getattr__")
    def first_use(original: Any, namespace: Any, name: str) -> Any:
        packet = original(namespace, name)
        if isinstance(packet, torch._ops.OpOverloadPacket):
            announce(f"{namespace.name}::{name}")
        return packet

    @around(stack, torch.library.Library, "impl")
    def new_kernel(original: Any, library: Any, op_name: Any, *args: Any, **kwargs: Any) -> None:
        original(library, op_name, *args, **kwargs)
        name = op_name if isinstance(op_name, str) else op_name.name()
        announce(name if "::" in name else f"{library.ns}::{name}")

    return stack


def require_op(name: str) -> str:
    """`name`, unless it is an aten op that does not exist. Other libraries may load later."""
    if name.startswith("aten::") and not overloads(name):
        close = get_close_matches(name, all_op_names(), n=1, cutoff=0.8)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise InputError(f"this torch has no op {name!r}{hint}")
    return name
