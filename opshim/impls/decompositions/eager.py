"""The table's decompositions with the checks that let them stand in for a kernel at run time."""

import functools
from typing import Any

import torch
from torch import Tensor

from opshim._base.bounded import BoundedDict
from opshim._torch.arguments import map_tensors, memory_id, tensors_in, with_tensors_for_numbers
from opshim._torch.ops import Op
from opshim._torch.schema import describe
from opshim.impls import variants
from opshim.impls.decompositions.common import need
from opshim.impls.decompositions.registry import Function, written_for

_result_dtypes: BoundedDict[torch.dtype] = BoundedDict()


@functools.cache
def find(op: Op) -> list[Function]:
    """The functions that compute `op` from other ops, in the order to try them.

    Each has the op's signature and may raise `Declined`. Whether its leaves stay on the device
    depends on the backend, and is for the router to find out.
    """
    found = _checked(op)
    functional = variants.functional_of(op)
    if functional is not None and functional != op:
        found += [variants.adapt(op, function) for function in _checked(functional)]
    return found


def _checked(op: Op) -> list[Function]:
    if describe(op).is_view or describe(op).is_mutable:
        return written_for(op)
    return [_like_a_kernel(op, function) for function in written_for(op)]


def _result_dtype(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype | None:
    """What the CPU's pointwise kernel gives. Raises `Declined` if it refuses such arguments."""
    # As text, since 1, 1.0 and True are equal, and promote differently.
    kinds = repr(map_tensors(lambda x: (x.dtype, x.dim() > 0), (args, kwargs)))
    key = op._name, kinds, torch.get_default_dtype()
    dtype = _result_dtypes.get(key)
    if dtype is None and isinstance(model := variants.rehearse(op, args, kwargs), Tensor):
        _result_dtypes.remember(key, dtype := model.dtype)
    return dtype


def _like_a_kernel(op: Op, function: Function) -> Function:
    """Gives results what callers expect of a kernel's: memory of their own, in a usual layout."""
    pointwise = torch.Tag.pointwise in op.tags

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        args = with_tensors_for_numbers(op, args)
        dtype = _result_dtype(op, args, kwargs) if pointwise else None
        result = function(*args, **kwargs)
        need(dtype is None or dtype == result.dtype, "the CPU's type rules")
        seen = tensors_in((*args, *kwargs.values()))
        if isinstance(result, (list, tuple)):
            settled = [_settle(item, seen) for item in result]
            return settled if isinstance(result, list) else tuple(settled)
        return _settle(result, seen)

    return run


def _settle(result: Any, seen: list[Tensor]) -> Any:
    if not isinstance(result, Tensor):
        return result
    if not result.is_contiguous() and not _keeps_a_layout(result, seen):
        result = result.contiguous()
    elif any(memory_id(result) == memory_id(other) for other in seen):
        result = result.clone()
    seen.append(result)
    return result


def _keeps_a_layout(result: Tensor, inputs: list[Tensor]) -> bool:
    """Whether the result is laid out as an input is, which is what the CPU's kernels keep."""
    if 0 in result.stride():
        return False
    if any(x.shape == result.shape and x.stride() == result.stride() for x in inputs):
        return True
    return any(
        result.is_contiguous(memory_format=layout)
        and any(x.is_contiguous(memory_format=layout) and not x.is_contiguous() for x in inputs)
        for layout in (torch.channels_last, torch.channels_last_3d)
    )
