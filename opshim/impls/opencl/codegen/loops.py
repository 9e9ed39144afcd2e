"""The generator for kernels that do independent work at each point of an index space.

Gather, scatter, scan, sort, pooling and resampling are all a few statements given to `each`.
"""

import functools
from collections.abc import Mapping, Sequence

import torch

from opshim.impls.opencl.codegen import statements as code
from opshim.impls.opencl.codegen.operands import Argument, Bound, Slot, Space, is_large, pack
from opshim.impls.opencl.runtime.api import source_program


def each(
    shape: Sequence[int],
    body: str,
    /,
    *,
    compute: torch.dtype = torch.float32,
    checks: str | None = None,
    helpers: str = "",
    vectorize: bool = True,
    more: Mapping[str, Argument] | None = None,
    **arguments: Argument,
) -> None:
    """Run `body` at every point of `shape`, in the memory order of the first operand.

    `compute` gives the C type `C`, `checks` names the op for `CHECK_INDEX`, and `helpers` is C for
    file scope. A body that is long or loops gains nothing from `vectorize`. `more` holds further
    arguments, such as those whose names are computed.
    """
    bound = Bound(shape, {**arguments, **(more or {})})
    names = list(bound.operands)
    space = Space(bound, range(len(shape)), names, names[0])
    if not space.points:
        return
    if not is_large(space.points):
        space.pad(5)
    elif vectorize:
        space.vectorize()
    fields = {"points": space.points, **space.fields("at")}
    fields.update((f"int_{name}", value) for name, value in bound.ints.items())
    text = _source(
        body,
        helpers,
        bound.slots(space),
        tuple(fields),
        tuple(bound.ints),
        tuple(bound.reals),
        checks is not None,
        len(space.sizes),
        space.width,
    )
    source_program(text, ACC=compute, **bound.defines()).each(
        "each", space.points, *bound.launch_arguments(compute, checks), pack(fields)
    )


@functools.cache
def _source(
    body: str,
    helpers: str,
    slots: tuple[Slot, ...],
    fields: tuple[str, ...],
    ints: tuple[str, ...],
    reals: tuple[str, ...],
    checks: bool,
    rank: int,
    width: int,
) -> str:
    return f"""{code.declarations(slots, fields)}
{helpers}
__kernel void each({code.parameters(slots, reals, checks)}, Layout layout) {{
if (get_global_id(0) >= (size_t)layout.points) return;
{code.integers(ints)}
{code.locate(slots, "at", rank, "get_global_id(0)")}
{code.arrays(slots, width)}
{code.loads(slots, "at", width)}
{code.for_vector(slots, "at", width, body)}
{code.stores(slots, "at", width)}
}}
"""
