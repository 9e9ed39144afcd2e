"""Serving a gap by the first route that works, and telling the recorder."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from time import perf_counter
from typing import Any, TypeVar

from opshim._base.errors import Declined, raise_if_signalled
from opshim._torch.dispatcher import CAN_REACH_OVERRIDDEN_KERNELS
from opshim._torch.modes import without_autograd_or_autocast, without_modes, without_torch_function
from opshim._torch.ops import Op
from opshim.backends.faults import Rule, matcher, rules_for
from opshim.backends.live import Backend
from opshim.backends.profile import Fault
from opshim.impls import opencl
from opshim.routing import signatures
from opshim.routing.failures import Crashed, message_of
from opshim.routing.gaps import Args, Gap, Kwargs
from opshim.routing.options import Options
from opshim.routing.recording import LOCATED_CALLS, Recorder, Tally
from opshim.routing.reproduction import reproduce
from opshim.routing.routes import (
    NOT_ALLOWED,
    ROUTES,
    Candidate,
    Request,
    inside_custom,
    unserved_error,
)
from opshim.routing.state import MOVING_DATA, claim_bytes, serving, state, unreported_bytes
from opshim.routing.trial import Planner

T = TypeVar("T")
#: The candidates of the allowed routes, each with its route's name, best first.
Plan = list[tuple[str, Candidate]]
_log = logging.getLogger(__name__)
_MOST_FAULTS_OF_AN_OP = 16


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
        # Keyed by id, since an op's own hash runs in Python. The candidates keep the op alive.
        self._plans: dict[tuple[int, str | None], Plan] = {}
        self._bugs: set[str] = set()
        self._planner = Planner()
        self._helpers: dict[object, Any] = {}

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
        # Before the clock starts: planning imports modules, which is no cost of this op.
        plan = self._plans.get((id(op), gap.route)) or self._plan(op, gap.route)
        started, unreported = perf_counter(), unreported_bytes()
        outer, given = state.serving, kwargs and signatures.as_given(kwargs)
        refusals = dict.fromkeys(gap.avoid, "it is known to go wrong here too")
        try:
            with without_autograd_or_autocast(), without_torch_function():
                route, result = self._first_route(plan, op, args, kwargs, gap, refusals)
        finally:
            state.serving = outer
        if route is None:
            raise self.refuse(op, args, kwargs, gap, refusals)
        copied = claim_bytes(unreported)
        # A step of opshim's own routes is no gap of the model's, unless it leaves the device.
        if not outer or outer[-1][1] == "custom" or copied or route in ("cpu", "custom"):
            self.record(op, args, given, gap, route, perf_counter() - started, copied)
        else:
            _log.debug("%s, a step of %s, took the %s route", op._name, outer[-1][0]._name, route)
        return result

    def record(
        self,
        op: Op | str,
        args: Args,
        kwargs: Kwargs,
        gap: Gap,
        route: str,
        seconds: float = 0.0,
        copied: int = 0,
        calls: int = 1,
    ) -> None:
        """Add to a row of the report. A name in place of the op counts what no mode is tracing."""
        row = op
        state.gaps += 1
        if gap.route and gap.status == "missing" and not isinstance(op, str):
            row = self.backend.kernel_of(op)  # As it would be without `force=`.
        tally = self.recorder.add(row, gap, route, seconds, copied, calls)
        if calls > 0 and _log.isEnabledFor(logging.DEBUG):
            name, why = getattr(op, "_name", op), gap.reason or "no kernel"
            _log.debug("%s is %s (%s), and took the %s route", name, gap.status, why, route)
        if gap.reproduce and not tally.reproduction:
            tally.reproduction = _reproduction(gap.reproduce)
        if isinstance(op, str):
            return
        if (call := traced.call) is not None:
            tally.via[call.op] = None
            if len(call.gaps) < 64:
                call.gaps += ((op, route),)
        if tally.calls <= LOCATED_CALLS:
            tally.add_example(signatures.text_of(args, kwargs))
            if not tally.reproduction and gap.status != "native":
                write = partial(reproduce, op, args, kwargs, self.backend, gap.status)
                tally.reproduction = _reproduction(write)

    def record_bug(self, where: str, error: BaseException) -> None:
        """Tell of an exception in opshim's own code, which the run goes on without."""
        text = f"A bug in opshim: {where} raised {type(error).__name__}"
        self.recorder.note(f'{text}. The logger "opshim" has its traceback, at warning level.')
        if text not in self._bugs:
            self._bugs.add(text)
            _log.warning("%s: %s", text, message_of(error), exc_info=error)

    def record_check(self, copied: int) -> None:
        """Count bytes that left the device only to be compared."""
        self.recorder.checked_bytes += copied

    @contextmanager
    def checking(self, op: Op) -> Iterator[None]:
        """Keep a check's ops out of the report, and count its copies apart from the model's."""
        before, call = unreported_bytes(), traced.call
        traced.call = TracedCall(op, self)
        try:
            with serving(op, "check"), without_modes(), without_torch_function():
                yield
        finally:
            traced.call = call
            self.record_check(claim_bytes(before))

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
        self.record(op, args, kwargs, Gap(gap.status, reason, gap.route), "none")
        return unserved_error(op, trouble, signatures.text_of(args, kwargs), allowed, refusals)

    def _plan(self, op: Op, forced: str | None) -> Plan:
        allowed = {"native", *([forced] if forced else self.options.routes)}
        plan, repairs = [], frozenset(fault.repair for fault, _ in self.rules.get(op, ()))
        for route in ROUTES:
            request = Request(op, self.backend, route.name == forced, self.fault_for, repairs)
            found = list(route.candidates(request)) if route.name in allowed else []
            if not found:
                why = route.absent if route.name in allowed else NOT_ALLOWED
                _log.debug("%s cannot take the %s route: %s", op._name, route.name, why)
            plan += [(route.name, candidate) for candidate in found]
        plan.sort(key=lambda step: step[1].leaves_device)
        return self._plans.setdefault((id(op), forced), plan)

    def _first_route(
        self, plan: Plan, op: Op, args: Args, kwargs: Kwargs, gap: Gap, refusals: dict[str, str]
    ) -> tuple[str | None, Any]:
        """The route that served the call, and its result. The others add to `refusals`."""
        outer, kind, served, result = state.serving, None, None, None
        crashes: tuple[tuple[str, BaseException], ...] = ()
        for route, (function, needs_trial, leaves, choose) in plan:
            if choose is not None:
                state.serving = outer
                function = choose(gap, args, kwargs)
            if function is None:
                continue
            # A route by which this op is being served further out would only lead here again.
            if route in gap.avoid or (op, route) in outer or (leaves and state.trial is not None):
                why = refusals.get(route) if route in gap.avoid else "another route is calling"
                _log.debug("%s cannot take the %s route: %s", op._name, route, why)
                continue
            state.serving = (*outer, (op, route))
            try:
                if needs_trial:
                    kind = kind or signatures.kind_of(args, kwargs)
                    key = op, kind, choose or function
                    result = self._planner.run(key, op, function, args, kwargs)
                else:
                    result = function(*args, **kwargs)
                served = route
                break
            except Declined as reason:
                _log.debug("%s was declined by the %s route: %s", op._name, route, reason)
                refusals.setdefault(route, str(reason))
                if isinstance(reason, Crashed):
                    crashes += ((route, reason.error),)
        # Only now: had a later route raised, the arguments would have been at fault.
        for route, error in crashes:
            self.record_bug(f"the {route} route of {op._name}", error)
        return served, result


def _reproduction(write: Callable[[], str]) -> str:
    try:
        return write()
    except Exception as error:
        raise_if_signalled(error)
        # An argument that cannot be written down must not stop the user's run.
        _log.warning("No reproduction could be written", exc_info=True)
        return f"# No reproduction could be written for these arguments ({type(error).__name__})."


def _may_be_faster(backend: Backend, options: Options) -> bool:
    # On older releases a guard above autograd could not hand small calls back to the backend.
    possible = CAN_REACH_OVERRIDDEN_KERNELS and opencl.shares_buffers(backend)
    return possible and options.faults and "opencl" in options.routes


@lru_cache(maxsize=8)
def _rules(faults: Iterable[Rule], version: str) -> dict[Op, list[tuple[Rule, Any]]]:
    found = rules_for(faults, version)
    return {op: [(fault, matcher(fault, op)) for fault in found[op]] for op in found}
