"""Telling `f(x).real`, where nothing else can see the complex tensor, from `z.real`."""

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor


def references(args: tuple[Any, ...]) -> tuple[int, ...]:
    """What refers to the first argument of a `__torch_function__`, in Python and in C++."""
    with torch._C.DisableTorchFunction():
        return sys.getrefcount(args[0]), args[0]._use_count()


class _Probe(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return references(args)


@cache
def _of_a_temporary() -> Any:
    def made() -> Tensor:
        with torch._C._DisableTorchDispatch():
            tensor = torch.zeros(1, dtype=torch.complex64, device="cpu")
        tensor.__class__ = _Probe
        return tensor

    named = made()
    # From Python 3.14 on, a name may add no reference, and then nothing can be told.
    return None if named.real == made().real else made().real


def is_temporary(found: tuple[int, ...]) -> bool:
    """Whether the `references` of an attribute's owner are those of a tensor with no name."""
    return not torch._C._is_torch_function_mode_enabled() and found == _of_a_temporary()
