"""Calls that a device cannot take because of their operands, though they name no dtype.

Arithmetic promotes to complex for a complex number, and a view can have any rank.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opshim._torch.arguments import accelerator_in, map_tensors
from opshim._torch.dispatcher import Handler, Kernel
from opshim._torch.ops import Op, lookup
from opshim._torch.schema import describe
from opshim._torch.strides import span_of
from opshim.compat.offload.tensors import Offloader
from opshim.routing.gaps import Args, Kwargs

aten = torch.ops.aten

#: They take a number, or a CPU tensor of no dimensions, beside a device's tensors.
_WITH_SCALARS = (
    *(f"{name}{form}" for name in ("add", "sub", "mul", "div") for form in (".Tensor", "_.Tensor")),
    *(f"{name}.out" for name in ("add", "sub", "mul", "div", "floor_divide")),
    *(f"_foreach_{name}{form}.Tensor" for name in ("add", "mul", "div") for form in ("", "_")),
    *("div.Tensor_mode", "div_.Tensor_mode", "div.out_mode", "floor_divide"),
    *("floor_divide_.Tensor", "rsub.Tensor", "rsub.Scalar", "pow.Scalar", "pow.Tensor_Scalar"),
    *("pow.Tensor_Tensor", "eq.Tensor", "ne.Tensor", "where.self"),
    *("masked_fill.Tensor", "masked_fill_.Tensor"),
)


def _rank_of_indexed(args: Args) -> int:
    indices = [index for index in args[1] if index is not None]
    masks = [index.dim() for index in indices if index.dtype in (torch.bool, torch.uint8)]
    others = [index.dim() for index in indices if index.dtype not in (torch.bool, torch.uint8)]
    return args[0].dim() - sum(masks) - len(others) + max([*others, int(bool(masks))])


#: The rank of the result, for the ops that can raise it.
_RANKS: dict[str, Callable[[Args], int]] = {
    **dict.fromkeys(
        ("view", "_unsafe_view", "_reshape_alias", "expand", "as_strided", "repeat"),
        lambda args: len(args[1]),
    ),
    **dict.fromkeys(("unsqueeze", "unfold", "diag_embed"), lambda args: args[0].dim() + 1),
    "stack": lambda args: args[0][0].dim() + 1,
    "embedding": lambda args: args[1].dim() + 1,
    "index.Tensor": _rank_of_indexed,
}


def handlers(offloader: Offloader) -> dict[Op, Handler]:
    """What to put in front of autograd, for a backend that would abort."""
    if not offloader.limits.aborts:
        return {}
    ops = {name: op for name in (*_WITH_SCALARS, *_RANKS) if (op := lookup(f"aten::{name}"))}
    return {
        op: partial(_by_rank, offloader, op) if name in _RANKS else _by_scalar(offloader, op)
        for name, op in ops.items()
    }


def _by_scalar(offloader: Offloader, op: Op) -> Handler:
    limits = offloader.limits
    promotes = not describe(op).written and not op.name().startswith("aten::_foreach")

    def is_unreadable(value: Any) -> bool:
        if not isinstance(value, Tensor):
            return type(value) is complex
        if not value.is_cpu or value.dim():
            return False
        # DirectML holds float16, but aborts when it reads such a scalar from the CPU.
        dtype = value.dtype
        return dtype is torch.float16 or (dtype in limits.dtypes and dtype is not torch.float64)

    def widen(home: torch.device, tensor: Tensor) -> Tensor:
        if not is_unreadable(tensor):
            return tensor
        return (tensor.float() if tensor.is_floating_point() else tensor.long()).to(home)

    def handler(native: Kernel, args: Args, kwargs: Kwargs) -> Any:
        if not any(map(is_unreadable, args)) or not (home := accelerator_in(args, kwargs)):
            return native(*args, **kwargs)
        if any(type(a) is complex or (isinstance(a, Tensor) and a.is_complex()) for a in args):
            if objection := limits.objection(torch.complex64):
                return offloader.run(op, args, kwargs, home, objection)
            return native(*args, **kwargs)
        # Through the op, since the dispatch keys in `native` are those of the old arguments.
        result = op(*map_tensors(partial(widen, home), args), **kwargs)
        pair = args[1:3] if op is aten.where.self else args[:2]
        if promotes and any(map(is_unreadable, pair)):
            # The wider scalar must not widen the result.
            dtype = torch.result_type(*pair)
            if dtype.is_floating_point and result.is_floating_point():
                return result.to(limits.lowered(dtype))
        return result

    return handler


def _by_rank(offloader: Offloader, op: Op, native: Kernel, args: Args, kwargs: Kwargs) -> Any:
    objection = offloader.limits.objection(None, _RANKS[op.name().removeprefix("aten::")](args))
    if not objection or not (home := accelerator_in(args, kwargs)):
        return native(*args, **kwargs)
    if op in (aten.as_strided.default, aten._reshape_alias.default):
        # Strides count in memory, which a copy of the tensor would lay out anew.
        base, size, stride, *offset = args
        run = base.as_strided((span_of(size, stride),), (1,), *offset)
        return offloader.run(aten.as_strided.default, (run, size, stride), {}, home, objection)
    return offloader.run(op, args, kwargs, home, objection)
