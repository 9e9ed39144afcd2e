"""Which ops have an OpenCL kernel. Each module in kernels/ registers its own with `@kernel`."""

from collections.abc import Callable
from typing import Any, TypeVar

from opshim._torch.arguments import tensors_in
from opshim._torch.autocast import outside_autocast
from opshim._torch.dispatcher import IMPLICIT, has_kernel
from opshim._torch.ops import Op, overloads
from opshim.impls.opencl.runtime.dtypes import c_type
from opshim.impls.opencl.runtime.memory import check_size
from opshim.impls.opencl.runtime.replay import Vary, replayed

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

REGISTERED: dict[Op, Function] = {}
COMPOSITES: dict[Op, Function] = {}
#: The ops whose function touches no tensor before it has looked for a plan.
DIRECT: set[Op] = set()


def kernel(
    *ops: Op,
    any_dtype: bool = False,
    replay: bool = True,
    checks: bool = True,
    direct: bool = False,
    vary: Vary | None = None,
) -> Callable[[F], F]:
    """Registers a function with the signature of these ops. It may raise `Declined`.

    `any_dtype` lets through the dtypes that OpenCL C cannot compute with, such as complex ones.
    `replay=False` is for a function that keeps plans itself, or whose calls never repeat.
    `checks=False` is for one that looks at its tensors' dtypes and sizes itself.
    `direct=True` goes with `replay=False` if all its work is done in one `replayed` function.
    `vary` turns a float argument into a `Varying`, so that one plan serves all its values.
    """

    def register(function: F) -> F:
        def checked(*args: Any, **kwargs: Any) -> Any:
            for tensor in tensors_in((*args, *kwargs.values())):
                if not any_dtype:
                    c_type(tensor.dtype)
                check_size(tensor.untyped_storage().nbytes() // tensor.element_size())
            return function(*args, **kwargs)

        chosen = checked if checks else function
        if not (replay or direct):
            chosen = outside_autocast(chosen)  # `replayed` sees to that for the others.
        for op in ops:
            REGISTERED[op] = replayed(chosen, vary) if replay else chosen
            if replay or direct:
                DIRECT.add(op)
        return function

    return register


def composite(op: Op) -> Callable[[F], F]:
    """Replaces, on the embedded device, an op that torch rewrites above autograd.

    The function must be made of differentiable ops. `op.decompose` is torch's own rewriting.
    """

    def register(function: F) -> F:
        COMPOSITES[op] = function
        return function

    return register


def family(name: str) -> list[Op]:
    """Every overload of an aten op and of its in-place form that a backend can serve."""
    ops = overloads(f"aten::{name}") + overloads(f"aten::{name}_")
    # A kernel for an op that torch rewrites above autograd would lose its gradients.
    return [op for op in ops if has_kernel(op.name(), "CPU") or not has_kernel(op.name(), IMPLICIT)]
