"""The error for a gap that no route serves."""

from collections.abc import Mapping

from opshim._base.errors import UnsupportedOpError
from opshim._torch.ops import Op
from opshim._torch.schema import describe
from opshim.routing.routes import selectable

NOT_ALLOWED = "not among the allowed routes"


def explain(
    op: Op, trouble: str, signature: str, allowed: frozenset[str], refusals: Mapping[str, str]
) -> UnsupportedOpError:
    lines = [f"{op.name()} {trouble}, and no route can serve it.", f"  called with: {signature}"]
    for name, route in selectable().items():
        reason = refusals.get(name, route.absent) if name in allowed else NOT_ALLOWED
        lines.append(f"  {name}: {reason}")
    advice = f'write it yourself with @opshim.register("{op.name()}")'
    if describe(op).is_view:
        advice = f"take this view of a CPU tensor, or {advice}"
    elif "cpu" not in allowed:
        advice = f'allow the "cpu" route in routes= and force=, or {advice}'
    return UnsupportedOpError("\n".join([*lines, f"To go on, {advice}."]))
