"""Running one node of a graph, and telling whether its launches can stand for it."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from opshim._torch.arguments import tensors_in
from opshim._torch.ops import Op
from opshim._torch.schema import describe
from opshim._torch.strides import is_dense
from opshim.compiler.rewriting import EXACT_STRIDES
from opshim.devices.opencl import DEVICE_TYPE
from opshim.impls.opencl.kernels import table

Values = dict[Node, Any]
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def run(node: Node, values: Values) -> None:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    result = node.target(*args, **kwargs)  # type: ignore[operator]
    values[node] = _as_traced(node, result) if EXACT_STRIDES in node.meta else result


def _as_traced(node: Node, value: Any) -> Any:
    """The value with its dimensions in the trace's order, for an op that sees the strides."""
    fake = node.meta.get("val")
    # A result that is not dense has the strides that its op was told to give it.
    if not isinstance(fake, Tensor) or not is_dense(value):
        return value
    hints = [s if isinstance(s, int) else s.node.hint or 0 for s in fake.stride()]
    order = sorted(range(fake.dim()), key=lambda d: -hints[d])
    ordered = value.permute(order)
    if ordered.is_contiguous():
        return value
    return ordered.contiguous().permute(sorted(range(len(order)), key=order.__getitem__))


def written(node: Node) -> list[Node]:
    found: list[Node] = []
    if isinstance(op := node.target, Op):
        given = describe(op).given(node.args, node.kwargs)
        map_arg([given.get(name) for name in describe(op).written], found.append)
    return found


def may_be_replayed(node: Node) -> bool:
    """False if it is known to do more than launch kernels. Its first run tells the rest."""
    op, result = node.target, node.meta.get("val")
    if not isinstance(op, Op):
        if op is operator.getitem:
            return may_be_replayed(node.all_input_nodes[0]) or not _on_the_host([result])
        return isinstance(result, _NUMBERS) and getattr(op, "__module__", "") in (
            *("_operator", "math", "torch"),
        )
    is_ours = op.namespace in ("aten", "prims") or op in table()
    if not is_ours or describe(op).is_inplace_view or torch.Tag.data_dependent_output in op.tags:
        return False
    # A number in a tensor is part of the plan's key. Any other must be uploaded each time.
    given = [each.meta.get("val") for each in node.all_input_nodes]
    return not _on_the_host([result]) and not any(t.dim() for t in _on_the_host(given))


def _on_the_host(values: list[Any]) -> list[Tensor]:
    found = tensors_in(values)
    return [t for t in found if t.device.type != DEVICE_TYPE or t.layout is not torch.strided]


def can_go_first(node: Node, ready: set[Node]) -> bool:
    """Whether it is work for the CPU that waits for nothing on the device."""
    op, results = node.target, list(tensors_in([node.meta.get("val")]))
    if not isinstance(op, Op) or op.namespace != "aten" or not results:
        return False
    is_pure = not (describe(op).is_random or describe(op).written)
    return is_pure and all(t.is_cpu for t in results) and ready.issuperset(node.all_input_nodes)
