"""The in-place and `out=` forms of an op, built from its functional form."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from opshim._torch.arguments import tensors_in
from opshim._torch.ops import Op, overloads
from opshim._torch.schema import describe
from opshim.errors import Declined

Function = Callable[..., Any]

# A factory's `out=` form takes these from the tensor that it fills.
_FACTORY_OPTIONS = ("dtype", "layout", "device", "pin_memory")


def _inputs(op: Op) -> list[tuple[str, bool]]:
    return [(a.type, a.keyword_only) for a in describe(op).arguments if not a.is_out]


def _without_options(op: Op) -> list[tuple[str, bool]]:
    arguments = describe(op).arguments
    return [(a.type, a.keyword_only) for a in arguments if a.name not in _FACTORY_OPTIONS]


@cache
def functional_of(op: Op) -> Op | None:
    """The form of an in-place or `out=` op that returns new tensors. None for any other op."""
    schema = describe(op)
    base = op.name().partition(".")[0]
    if schema.outs:
        names = [base]
    elif schema.written == schema.names[:1] != () and not schema.is_inplace_view:
        namespace, _, name = base.partition("::")
        if not name.endswith("_"):
            return None
        names = [f"{namespace}::__{name[3:]}" if name.startswith("__i") else base[:-1]]
    else:
        return None
    wanted = _inputs(op)
    candidates = [
        other
        for name in names
        for other in overloads(name)
        if not any(describe(other).returns) and not describe(other).outs
        if describe(other).returns and not describe(other).is_view
    ]
    exact = [other for other in candidates if _inputs(other) == wanted]
    factories = [other for other in candidates if _without_options(other) == wanted]
    return next(iter(exact or (factories if schema.outs else ())), None)


def adapt(op: Op, function: Function) -> Function:
    """`function`, which computes `functional_of(op)`, with the signature and effect of `op`."""
    schema = describe(op)
    functional = functional_of(op)
    if functional is None:
        raise ValueError(f"{op.name()} has no functional form")
    is_factory = "device" in describe(functional).names and "device" not in schema.names
    # Elsewhere the target's dtype decides how the op computes, so a cast afterwards would differ.
    casts = torch.Tag.pointwise in functional.tags or not schema.outs

    def adapted(*args: Any, **kwargs: Any) -> Any:
        targets = [kwargs.pop(name) for name in schema.outs] or [args[0]]
        if is_factory:
            kwargs.update(dtype=targets[0].dtype, device=targets[0].device)
        results = function(*args, **kwargs)
        pairs = list(zip(tensors_in(targets), tensors_in([results]), strict=True))
        for target, result in pairs:
            _check(target, result, casts, resizes=bool(schema.outs))
        for target, result in pairs:
            if target.shape != result.shape:
                target.resize_(result.shape)
            target.copy_(result)
        if not schema.returns:
            return None
        return targets[0] if len(targets) == 1 else tuple(targets)

    return adapted


def _check(target: Tensor, result: Tensor, casts: bool, resizes: bool) -> None:
    """Leave whatever is unusual to the CPU's kernel, which knows the right result or error."""
    if target.dtype != result.dtype and not (casts and torch.can_cast(result.dtype, target.dtype)):
        raise Declined(f"its {result.dtype} result does not suit a {target.dtype} tensor")
    if target.shape != result.shape and not resizes:
        raise Declined("its result has another shape than the tensor to write to")
