"""Which functional op an in-place or `out=` op is a form of, from their schemas."""

from functools import cache

from opshim._torch.ops import Op, overloads
from opshim._torch.schema import describe

# A factory's `out=` form takes these from the tensor that it fills.
_FACTORY_OPTIONS = ("dtype", "layout", "device", "pin_memory")


def _inputs(op: Op, without: tuple[str, ...] = ()) -> list[tuple[str, bool]]:
    arguments = describe(op).arguments
    return [(a.type, a.keyword_only) for a in arguments if not a.is_out and a.name not in without]


@cache
def functional_of(op: Op) -> Op | None:
    """The form of an in-place or `out=` op that returns new tensors. None for any other op."""
    schema = describe(op)
    base = op.name().partition(".")[0]
    if not schema.outs:
        if schema.written != schema.names[:1] or not schema.written or schema.is_inplace_view:
            return None
        namespace, _, name = base.partition("::")
        if not name.endswith("_"):
            return None
        base = f"{namespace}::__{name[3:]}" if name.startswith("__i") else base[:-1]
    wanted = _inputs(op)
    candidates = [
        other
        for other in overloads(base)
        if not any(describe(other).returns) and not describe(other).outs
        if describe(other).returns and not describe(other).is_view
    ]
    exact = [other for other in candidates if _inputs(other) == wanted]
    factories = [other for other in candidates if _inputs(other, _FACTORY_OPTIONS) == wanted]
    return next(iter(exact or (factories if schema.outs else ())), None)
