"""Guards in front of autograd, on any torch release, and the lists of ops that need one."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from opshim._torch.arguments import with_tensors_for_numbers
from opshim._torch.dispatcher import IMPLICIT, Handler, Kernels, has_kernel, own_kernel
from opshim._torch.ops import Op, lookup

_DTYPE = re.compile(r"ScalarType\?? dtype")
_ELSEWHERE = DispatchKeySet(DispatchKey.AutogradOther)


@cache
def ops_taking_a_dtype() -> list[Op]:
    """The functional aten ops whose caller can choose the result's dtype."""
    return _aten_ops(lambda schema: not schema.is_mutable and _DTYPE.search(str(schema)))


@cache
def ops_with_out() -> list[Op]:
    """The aten ops with `out=`, but for those that torch generates from the functional form."""
    found = _aten_ops(lambda schema: schema.arguments and schema.arguments[-1].is_out)
    return [op for op in found if torch.Tag.generated not in op.tags]


def _aten_ops(wanted: Callable[[Any], object]) -> list[Op]:
    schemas = (s for s in torch._C._jit_get_all_schemas() if s.name.startswith("aten::"))
    return [op for s in schemas if wanted(s) and (op := lookup(f"{s.name}.{s.overload_name}"))]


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
