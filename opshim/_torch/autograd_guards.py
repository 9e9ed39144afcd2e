"""Guards in front of autograd, on any torch release, and the lists of ops that need one."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from opshim._torch.arguments import with_tensors_for_numbers
from opshim._torch.dispatcher import IMPLICIT, Handler, Kernels, has_kernel, own_kernel
from opshim._torch.ops import Op, lookup

_ELSEWHERE = DispatchKeySet(DispatchKey.AutogradOther)


@cache
def ops_taking_a_dtype() -> list[Op]:
    """The functional aten ops whose caller can choose the result's dtype."""
    found = []
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("aten::") and not schema.is_mutable:
            text = str(schema)
            if "ScalarType? dtype" in text or "ScalarType dtype" in text:
                found.append(lookup(f"{schema.name}.{schema.overload_name}"))
    return [op for op in found if op is not None]


@cache
def ops_with_out() -> list[Op]:
    """The aten ops with `out=`, but for those that torch generates from the functional form."""
    found = (
        lookup(f"{schema.name}.{schema.overload_name}")
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::") and schema.arguments and schema.arguments[-1].is_out
    )
    return [op for op in found if op is not None and torch.Tag.generated not in op.tags]


def above_autograd(kernels: Kernels, op: Op, key: str, handler: Handler) -> None:
    """Put `handler` in front of autograd, for one backend's tensors."""
    earlier = own_kernel(op.name(), "Autograd" + key)
    if earlier is None and has_kernel(op.name(), "Autograd" + key):
        return  # The backend's own, which old releases of torch could not reach again.
    composite = has_kernel(op.name(), IMPLICIT) and not has_kernel(op.name(), key)
    takes_numbers = torch._C._should_allow_numbers_as_tensors(op._opname)

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        native: Callable[..., Any]
        if earlier is not None:
            native = partial(earlier, keyset)
        elif composite:
            native = partial(op._op_dk, DispatchKey.CompositeImplicitAutograd)
        elif takes_numbers and not all(isinstance(a, torch.Tensor) for a in args[:2]):
            # A redispatch refuses the number in `x * 2`. A call by key wraps it again.
            native = partial(op._op_dk, DispatchKey.Autograd)
        else:
            # Torch's autograd kernel is the same on every Autograd key, and this one is still its.
            native = partial(op.redispatch, keyset.remove(DispatchKey.AutogradCPU) | _ELSEWHERE)
        return handler(native, with_tensors_for_numbers(op, args), kwargs)

    kernels.override(op.name(), "Autograd" + key, kernel, with_keyset=True)
