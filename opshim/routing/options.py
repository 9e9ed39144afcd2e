"""The keywords of `patch()`, checked."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from opshim._base.errors import InputError
from opshim._torch.ops import Op, qualified, require_op
from opshim.backends.profile import Fault, load_faults
from opshim.report.schema import VERIFIED
from opshim.routing.routes import selectable

Verify = bool | Literal["once"]


@dataclass(frozen=True)
class Options:
    trace: bool = True
    routes: frozenset[str] = field(default_factory=lambda: frozenset(selectable()))
    #: Op name to route. A name without an overload covers all of them.
    force: Mapping[str, str] = field(default_factory=dict)
    verify: Verify = False
    #: Whether the backend's known faults apply.
    faults: bool = True
    #: Faults from a saved report or profile.
    added_faults: tuple[Fault, ...] = ()
    float64: str = "cpu"

    def forced_route(self, op: Op) -> str | None:
        if not self.force:
            return None
        base, _, overload = op.name().partition(".")
        return self.force.get(f"{base}.{overload or 'default'}") or self.force.get(base)

    def inside(self, outer: "Options") -> "Options":
        """These options in a nested patch, which must not undo what keeps the outer one right."""
        return replace(
            self,
            trace=self.trace or bool(outer.verify),
            force={**outer.force, **self.force},
            verify=max(self.verify, outer.verify, key=VERIFIED.index),
            added_faults=(*outer.added_faults, *self.added_faults),
        )


def parse(trace: Any, routes: Any, force: Any, verify: Any, faults: Any, float64: Any) -> Options:
    if not isinstance(trace, bool):
        raise InputError(f"trace must be True or False, not {trace!r:.60}")
    if not isinstance(verify, (bool, str)) or verify not in VERIFIED:
        raise InputError(f"verify must be True or False, or 'once', not {verify!r:.60}")
    if float64 not in ("cpu", "downcast"):
        raise InputError(f"float64 must be 'cpu' or 'downcast', not {float64!r:.60}")
    if not isinstance(faults, (bool, str, os.PathLike)):
        raise InputError(f"faults must be True, False or a file's path, not {faults!r:.60}")
    return Options(
        # Verifying means looking at every op.
        trace=trace or bool(verify),
        routes=_routes(routes),
        force=_force(force),
        verify="once" if verify == "once" else bool(verify),
        faults=faults is not False,
        added_faults=() if isinstance(faults, bool) else tuple(load_faults(faults)),
        float64=float64,
    )


def _route(route: Any) -> str:
    if route not in (*selectable(), "native"):
        raise InputError(f"there is no route {route!r:.60}: choose from {', '.join(selectable())}")
    return route


def _routes(routes: Any) -> frozenset[str]:
    if routes is None:
        return frozenset(selectable())
    if not isinstance(routes, Iterable):
        raise InputError(f"routes must be names such as ('decomposition',), not {routes!r:.60}")
    return frozenset(map(_route, [routes] if isinstance(routes, str) else routes))


def _force(force: Any) -> dict[str, str]:
    if force is None:
        return {}
    if not isinstance(force, Mapping):
        raise InputError(f"force must be a dict such as {{'aten::mm': 'cpu'}}, not {force!r:.60}")
    return {_op_name(op): _route(route) for op, route in force.items()}


def _op_name(op: Any) -> str:
    if isinstance(op, Op):
        return op.name() if "." in op.name() else f"{op.name()}.default"
    name = getattr(op, "_qualified_op_name", op)  # `torch.ops.aten.mm` stands for its overloads.
    if not isinstance(name, str):
        raise InputError(f"force takes op names such as 'aten::mm', not {op!r:.60}")
    return require_op(qualified(name))
