"""Serving a gap by the first route that works, and telling the recorder."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from time import perf_counter
from typing import Any, TypeVar

from opshim._base.errors import Declined
from opshim._torch.dispatcher import CAN_REACH_OVERRIDDEN_KERNELS
from opshim._torch.modes import without_autograd_or_autocast, without_torch_function
from opshim._torch.ops import Op
from opshim.backends.faults import Rule, matcher, rules_for
from opshim.backends.live import Backend
from opshim.backends.profile import Fault
from opshim.impls import custom, opencl
from opshim.impls.host import roundtrip
from opshim.report import schema
from opshim.routing import contiguous, signatures, unserved
from opshim.routing.candidates import Candidate, candidates
from opshim.routing.failures import mark_final
from opshim.routing.options import Options
from opshim.routing.recording import Recorder, Tally
from opshim.routing.state import MOVING_DATA, claim_bytes, state, unreported_bytes
from opshim.routing.trial import Planner

T = TypeVar("T")
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_MOST_FAULTS_OF_AN_OP = 16


@dataclass(frozen=True)
class Gap:
    """Why the backend's kernel cannot take a call."""

    #: "missing", "failed" or "wrong"; "native" if only `force=` diverts it.
    status: str
    reason: str = ""
    #: The one route to take, whatever `routes=` allows.
    route: str | None = None
    #: Routes that are known to go wrong on this call.
    avoid: tuple[str, ...] = ()
    #: The backend's kernel, if it is worth trying on contiguous copies.
    native: Callable[..., Any] | None = None


FOR_SPEED = Gap("native", schema.FOR_SPEED)


class TracedCall:
    """An op that the model called, for as long as it runs."""

    __slots__ = ("gaps", "op", "router")

    def __init__(self, op: Op, router: "Router") -> None:
        self.op = op
        self.router = router
        #: The op and route of each gap that was reported on the way.
        self.gaps: tuple[tuple[Op, str], ...] = ()


class _Traced(threading.local):
    call: TracedCall | None = None


traced = _Traced()


class _NoRoute(Exception):
    def __init__(self, refusals: dict[str, str]) -> None:
        self.refusals = refusals


class Router:
    """One patch's decisions for one backend."""

    def __init__(self, backend: Backend, options: Options) -> None:
        self.backend = backend
        self.options = options
        self.recorder = Recorder(backend)
        known = backend.profile.faults if backend.profile and options.faults else ()
        self.rules = _rules((*known, *options.added_faults), backend.version)
        slow = backend.profile.slow if backend.profile and _may_be_faster(backend, options) else ()
        self.slow = _rules(slow, backend.version)
        self._slow_names = {op.name() for op in self.slow}
        self._candidates: dict[tuple[Op, str | None], list[Candidate]] = {}
        self._planner = Planner()
        self._helpers: dict[object, Any] = {}

    def count_afresh(self) -> None:
        """Start on a new recorder, and keep what has been learned about the backend."""
        self.recorder = Recorder(self.backend)

    def helper(self, kind: Callable[["Router"], T]) -> T:
        """This router's one instance of a class that is built on it, such as its `Rescuer`."""
        return self._helpers.get(kind) or self._helpers.setdefault(kind, kind(self))

    def native_tally(self, op: Op) -> Tally:
        """The row of the backend's own kernel, for tracing to count in without a call."""
        return self.recorder.tally(op, "native", self.backend.native_route)

    def forced_route(self, op: Op) -> str | None:
        """The route that `force=` gives this call. The steps of that route itself are exempt."""
        route = self.options.forced_route(op)
        if route is None or route == "native" or (route == "custom" and inside_custom(op)):
            return None
        return None if state.serving and state.serving[-1][1] in MOVING_DATA else route

    def fault_for(self, op: Op, args: Args, kwargs: Kwargs) -> Fault | None:
        """The known fault that this call would meet."""
        for fault, matches in self.rules.get(op, ()):
            if matches(args, kwargs):
                return None if self.options.forced_route(op) == "native" else fault
        return None

    def learn(self, fault: Fault) -> None:
        """Keep a fault for the report, from where a later patch can take it."""
        found = self.recorder.faults.setdefault(fault.op, {})
        if len(found) < _MOST_FAULTS_OF_AN_OP or fault.when in found or not fault.when:
            found[fault.when] = fault

    def serve(self, op: Op, args: Args, kwargs: Kwargs, gap: Gap) -> Any:
        if (op, gap.route) not in self._candidates:
            # Before the clock starts: this imports modules, which is no cost of this op.
            self._candidates[op, gap.route] = candidates(op, self.backend, gap.route)
        started, unreported = perf_counter(), unreported_bytes()
        outer, given = state.serving, kwargs and signatures.as_given(kwargs)
        try:
            with without_autograd_or_autocast(), without_torch_function():
                route, result = self._first_route(op, args, kwargs, gap, outer)
        except _NoRoute as failure:
            raise self.refuse(op, args, kwargs, gap, failure.refusals) from None
        finally:
            state.serving = outer
        copied = claim_bytes(unreported)
        # A step of opshim's own routes is no gap of the model's, unless it leaves the device.
        if not outer or outer[-1][1] == "custom" or copied or route in ("cpu", "custom"):
            self.record(op, args, given, gap, route, perf_counter() - started, copied)
        return result

    def record(
        self,
        op: Op,
        args: Args,
        kwargs: Kwargs,
        gap: Gap,
        route: str,
        seconds: float,
        copied: int,
        calls: int = 1,
    ) -> None:
        call = traced.call
        if call is not None and len(call.gaps) < 64:
            call.gaps += ((op, route),)
        named: Op | str
        named = self.backend.kernel_of(op) if gap.route and gap.status == "missing" else op
        whole = opencl.PART_OF.get(op.name()) if self._slow_names else None
        if whole and whole in self._slow_names and route == "opencl":
            # The backend lacks this op, but only opshim asked for it.
            named, gap = whole, FOR_SPEED
        tally = self.recorder.add(named, gap.status, route, copied, seconds, gap.reason, calls)
        if call is not None:
            tally.via[call.op] = None
        if tally.wants_examples:
            tally.add_example(signatures.text_of(args, kwargs))
            if not tally.reproduction and gap.status != "native":
                tally.reproduction = _reproduction(op, args, kwargs, self.backend, gap.status)

    def refuse(
        self, op: Op, args: Args, kwargs: Kwargs, gap: Gap, refusals: dict[str, str]
    ) -> Exception:
        """Record that nothing serves the call, and return the error to raise."""
        if state.trial is not None:
            state.trial.fail(f"it needs {op.name()}, which cannot stay on the device")
        trouble = {
            "missing": f"is missing on {self.backend.name}",
            "native": f"is forced to the {gap.route} route",
        }.get(gap.status, f"is faulty on {self.backend.name} ({gap.reason})")
        allowed = frozenset([gap.route]) if gap.route else self.options.routes
        why = "; ".join(f"{route}: {reason}" for route, reason in refusals.items())
        reason = gap.reason or why or "no allowed route has it"
        self.record(op, args, kwargs, Gap(gap.status, reason, gap.route), "none", 0.0, 0)
        return unserved.explain(op, trouble, signatures.text_of(args, kwargs), allowed, refusals)

    def _first_route(
        self, op: Op, args: Args, kwargs: Kwargs, gap: Gap, outer: tuple[tuple[Op, str], ...]
    ) -> tuple[str, Any]:
        allowed: Any = (gap.route,) if gap.route else self.options.routes
        refusals = dict.fromkeys(gap.avoid, "it is known to go wrong here too")
        if refusals:
            allowed = [route for route in allowed if route not in refusals]
        # The routes by which this op is being served further out would only lead here again.
        taken = [route for other, route in outer if other is op] if outer else ()

        if "custom" in allowed and (function := custom.find(op)) and not inside_custom(op):
            state.serving = (*outer, (op, "custom"))
            try:
                return "custom", _run_custom(function, args, kwargs)
            except Declined as reason:
                refusals["custom"] = str(reason)

        found = self._candidates[op, gap.route]
        if gap.native and "native" not in gap.avoid and contiguous.could_help(op, args, kwargs):
            retry = contiguous.on_copies(op, gap.native, self.fault_for)
            found = [Candidate("native", retry, needs_trial=True), *found]
        kind = None
        for route, function, needs_trial, leaves in found:
            if route not in allowed and route != "native":
                continue
            if route in taken or (leaves and state.trial is not None):
                continue
            state.serving = (*outer, (op, route))
            try:
                if not needs_trial:
                    return route, function(*args, **kwargs)
                kind = kind or signatures.kind_of(args, kwargs)
                key = op, kind, None if route == "native" else function
                return route, self._planner.run(key, op, function, args, kwargs)
            except Declined as reason:
                refusals.setdefault(route, str(reason))

        if state.trial is None:
            if gap.route == "decomposition" and "decomposition" not in taken:
                # The user asked for it, so its leaves may take whichever routes are allowed.
                for function in (c.function for c in found if c.needs_trial):
                    try:
                        return "decomposition", function(*args, **kwargs)
                    except Declined:
                        continue
            if "cpu" in allowed and "cpu" not in taken:
                state.serving = (*outer, (op, "cpu"))
                try:
                    return "cpu", roundtrip.run(op, args, kwargs)
                except Declined as reason:
                    refusals["cpu"] = str(reason)
        raise _NoRoute(refusals)


def _may_be_faster(backend: Backend, options: Options) -> bool:
    # On older releases a guard above autograd could not hand small calls back to the backend.
    possible = CAN_REACH_OVERRIDDEN_KERNELS and opencl.shares_buffers(backend)
    return possible and options.faults and "opencl" in options.routes


def inside_custom(op: Op) -> bool:
    """Whether the user's own function for this op is the caller, and so wants the usual routes."""
    return any(
        route == "custom" and _family(other) == _family(op) for other, route in state.serving
    )


def _family(op: Op) -> str:
    return op.name().partition(".")[0].rstrip("_")


def _run_custom(function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    try:
        return function(*args, **kwargs)
    except Declined:
        raise
    except Exception as error:
        mark_final(error)  # Another route would hide the user's bug.
        raise


@lru_cache(maxsize=8)
def _rules(faults: Iterable[Rule], version: str) -> dict[Op, list[tuple[Rule, Any]]]:
    found = rules_for(faults, version)
    return {op: [(fault, matcher(fault, op)) for fault in found[op]] for op in found}


def _reproduction(op: Op, args: Args, kwargs: Kwargs, backend: Backend, status: str) -> str:
    from opshim.routing.reproduction import reproduce

    try:
        return reproduce(op, args, kwargs, backend, status)
    except Exception as error:
        # An argument that cannot be written down must not stop the user's run.
        return f"# No reproduction could be written for these arguments ({type(error).__name__})."
