"""The built-in functions that might serve an op on a backend, best first."""

from collections.abc import Callable
from typing import Any, NamedTuple

from opshim._torch.dispatcher import composite_kernel
from opshim._torch.ops import Op
from opshim.backends.live import Backend
from opshim.impls import decompositions, opencl, simplifying, structural, variants


class Candidate(NamedTuple):
    route: str
    function: Callable[..., Any]
    #: It is made of other ops, so only a trial shows whether it stays on the device.
    needs_trial: bool = False
    #: It copies its arguments off the device.
    leaves: bool = False


def candidates(op: Op, backend: Backend, forced: str | None) -> list[Candidate]:
    """Everything but the user's function, which comes first, and the CPU, which comes last."""
    found = []
    if metadata_only := structural.find(op):
        found.append(Candidate("decomposition", metadata_only))
    kernel = opencl.find(op, backend, forced == "opencl")
    staged = bool(getattr(kernel, "staged", False))
    if kernel is not None and not staged:
        found.append(Candidate("opencl", kernel))
    found += [Candidate("decomposition", f, needs_trial=True) for f in _compositions(op, backend)]
    if kernel is not None and staged:
        found.append(Candidate("opencl", kernel, leaves=True))
    return found


def _compositions(op: Op, backend: Backend) -> list[Callable[..., Any]]:
    found = list(decompositions.find(op))
    functional = variants.functional_of(op)
    if functional is not None and backend.kernel_of(functional) is not op:
        # Where the backend has the functional form, that one kernel beats any decomposition.
        position = 0 if functional.name() in backend.kernels() else len(found)
        found.insert(position, variants.adapt(op, functional))
    if not backend.is_missing(op) and (composite := composite_kernel(op)):
        found.append(composite)
    if backend.native_route == "native" and not backend.is_missing(backend.kernel_of(op)):
        found = [*simplifying.find(op), *found]
    return found
