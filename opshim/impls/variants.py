"""The in-place and `out=` forms of an op, built from its functional form."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import Declined, raise_if_signalled
from opshim._torch.arguments import map_tensors, memory_id, tensors_in
from opshim._torch.functional import functional_of
from opshim._torch.ops import Op, overloads
from opshim._torch.schema import describe
from opshim._torch.strides import is_dense, overlapping, place_of, span

Function = Callable[..., Any]


def adapt(op: Op, function: Function) -> Function:
    """`function`, which computes `functional_of(op)`, with the signature and effect of `op`."""
    schema = describe(op)
    functional = functional_of(op)
    if functional is None:
        raise ValueError(f"{op.name()} has no functional form")
    is_factory = "device" in describe(functional).names and "device" not in schema.names
    # Elsewhere the target's dtype decides how the op computes, so a cast afterwards would differ.
    pointwise = torch.Tag.pointwise in functional.tags
    # A structured in-place op arrives here as its `out=` form, with `out` being its first argument.
    base = functional.name().partition(".")[0]
    overwritable = None if pointwise else int(not schema.outs or bool(overloads(f"{base}_")))

    def adapted(*args: Any, **kwargs: Any) -> Any:
        outs = {name: kwargs.pop(name) for name in schema.outs}
        targets = list(outs.values()) or [args[0]]
        if isinstance(targets[0], Tensor):
            if schema.is_random and not targets[0].is_contiguous():
                raise Declined("what is drawn depends on the layout of the tensor to fill")
            _check_overlap(targets, tensors_in(args), overwritable)
        if is_factory:
            kwargs.update(dtype=targets[0].dtype, device=targets[0].device)
        results = function(*args, **kwargs)
        pairs = list(zip(tensors_in(targets), tensors_in([results]), strict=True))
        for target, result in pairs:
            if target.dtype != result.dtype:
                if not pointwise:
                    raise Declined(f"its {result.dtype} result does not suit {target.dtype}")
                rehearse(op, args, {**kwargs, **outs})
            if target.shape != result.shape and not outs:
                raise Declined("its result has another shape than the tensor to write to")
        for target, result in pairs:
            if target.shape != result.shape:
                target.resize_(result.shape)
            target.copy_(result)
        if not schema.returns:
            return None
        return targets[0] if len(targets) == 1 else tuple(targets)

    return adapted


def _check_overlap(targets: list[Tensor], inputs: list[Tensor], overwritable: int | None) -> None:
    """Leave to the CPU's kernel, which mostly refuses them, the writes that reach into an input.

    The first `overwritable` inputs, or all of them, may be the very tensor that is written.
    """
    for target in targets:
        if span(target) < target.numel():
            raise Declined("it would write to one place twice")
        memory = memory_id(target)
        for position, other in enumerate(inputs):
            if other is target or memory_id(other) == memory:
                same = place_of(other) == place_of(target)
                if same and (overwritable is None or position < overwritable):
                    continue
                dense = is_dense(target) and is_dense(other)
                if (same or dense) and overlapping([target, other]):
                    raise Declined("it would write over one of its inputs")


def rehearse(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A pointwise op on one made-up element, to learn which types and settings the CPU refuses."""

    def one_element(x: Tensor) -> Tensor:
        return torch.ones((1,) * min(x.dim(), 1), dtype=x.dtype, device="cpu")

    try:
        return op(*map_tensors(one_element, args), **map_tensors(one_element, kwargs))
    except (RuntimeError, TypeError, ValueError) as error:
        raise_if_signalled(error)
        raise Declined(f"the CPU refuses such arguments: {error}") from None
