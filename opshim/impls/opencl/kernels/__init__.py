"""The kernels of torch's ops. Each module registers its own with `@kernel`."""

import functools
import importlib
import pkgutil

from opshim._torch.ops import Op
from opshim.impls import variants
from opshim.impls.opencl.kernels import complex_numbers
from opshim.impls.opencl.runtime.registry import DIRECT, REGISTERED, Function, family
from opshim.impls.opencl.runtime.replay import replayed


@functools.cache
def table() -> dict[Op, Function]:
    """Every op with a kernel, the in-place and `out=` forms of functional ones included."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    found = dict(REGISTERED)
    for name in {op.name().partition("::")[2].partition(".")[0] for op in REGISTERED}:
        for op in family(name):
            functional = None if op in found else variants.functional_of(op)
            if functional in REGISTERED:
                found[op] = replayed(variants.adapt(op, REGISTERED[functional]))
                DIRECT.add(op)
    complex_numbers.extend(found)
    return found
