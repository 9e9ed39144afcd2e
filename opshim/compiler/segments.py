"""A run of a graph's nodes. It is recorded and fused once for each set of shapes, then replayed."""

import collections
import itertools
import logging
import operator
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opshim._base.bounded import BoundedDict
from opshim._torch import aot
from opshim._torch.arguments import tensors_in
from opshim._torch.modes import without_modes
from opshim._torch.ops import Op
from opshim._torch.shortcuts import active_modes
from opshim.compiler import checking, nodes, rewriting
from opshim.compiler.nodes import Values
from opshim.impls.opencl.fusion.capture import Capture
from opshim.impls.opencl.fusion.plans import Call, GraphPlan, Origin
from opshim.impls.opencl.runtime.builders import builders
from opshim.impls.opencl.runtime.context import current, state
from opshim.impls.opencl.runtime.memory import block_of
from opshim.impls.opencl.runtime.replay import Unplannable, plan_store
from opshim.routing import Router
from opshim.routing.call_sites import with_phase
from opshim.routing.router import TracedCall, traced
from opshim.routing.state import state as routing

_log = logging.getLogger(__name__)
# Of all of one segment's plans together. Shapes without end must not make memory grow.
_MOST_LAUNCHES = 1 << 17
_AS_REPORTED = {torch.ops.aten.reshape.default: torch.ops.aten.view.default}


class Segment:
    def __init__(
        self, run: tuple[Node, ...], spent: Mapping[Node, list[Node]], is_planned: bool
    ) -> None:
        """`spent` has the values that each node is the last to need."""
        self.nodes, self.is_planned, self._spent = run, is_planned, spent
        own, ended = set(run), {each for node in run for each in spent[node]}
        used = dict.fromkeys(each for node in run for each in node.all_input_nodes)
        inputs = [node for node in used if node not in own]
        # A list of tensors that is the same at every call is keyed far faster than single ones.
        self._steady = [node for node in inputs if _is_steady(node)]
        self._others = [node for node in inputs if not _is_steady(node)]
        self._consumed = [node for node in inputs if node in ended]
        self._outputs = [node for node in run if node not in ended]
        ops = (node.target for node in run if isinstance(node.target, Op))
        self._calls = collections.Counter(_AS_REPORTED.get(op, op) for op in ops)
        #: By key: the plan, or None if there can be none.
        self._plans: dict[Any, GraphPlan | None] = plan_store()
        self._verified: weakref.WeakSet[GraphPlan] = weakref.WeakSet()
        self._seen: BoundedDict[None] = BoundedDict()

    def run(self, values: Values, router: Router | None) -> Sequence[Node]:
        """Returns the nodes that have turned out to do more than launch kernels."""
        if not self.is_planned or state.recording is not None:
            self._one_by_one(values)
            return ()
        options, get = router and router.options, values.__getitem__
        verifies = bool(options and options.verify)
        settings = options and (*options.force.items(), options.added_faults, verifies)
        try:
            call = Call(([*map(get, self._steady)], *map(get, self._others)), settings)
        except Unplannable:
            return self._one_by_one(values)
        plan = self._plans.get(call.key, self)
        if type(plan) is GraphPlan:
            with without_modes() if active_modes() else nullcontext():
                if router and verifies and plan not in self._verified:
                    results = self._verify(plan, call, values, router)
                    self._drop_consumed(values)
                else:
                    self._drop_consumed(values)
                    results = plan.run(call)
                values.update(zip(self._outputs, results, strict=True))
            self._count(router)
            return ()
        # Recording costs several runs, and many shapes never come back. The very first usually
        # does, but `verify` must see each op before it is fused.
        is_due = plan is self and (hash(call.key) in self._seen or not (self._seen or verifies))
        self._seen.remember(hash(call.key), None)
        if not is_due:
            call.release()
            return self._one_by_one(values)
        with without_modes():
            return self._record(values, router, call)

    def _drop_consumed(self, values: Values) -> None:
        for node in self._consumed:
            del values[node]

    def _one_by_one(self, values: Values) -> Sequence[Node]:
        """Returns the nodes that met a gap."""
        routed = []
        for node in self.nodes:
            gaps = routing.gaps
            nodes.run(node, values)
            if routing.gaps != gaps:
                routed.append(node)
            for each in self._spent[node]:
                del values[each]
        return routed

    def _record(self, values: Values, router: Router | None, call: Call) -> Sequence[Node]:
        positions = {id(tensor): position for position, tensor in enumerate(call.tensors)}
        origins = [_origin(node, values, positions) for node in self._outputs]
        key, arguments = call.key, call.release()
        capture, single, routed = Capture(), [], []
        for node in self.nodes:
            gaps, capture.replayable = routing.gaps, True
            with _recorded(capture, node, router):
                nodes.run(node, values)
            if routing.gaps != gaps:
                routed.append(node.target)
            if routing.gaps != gaps or not capture.replayable:
                single.append(node)
            capture.end_op(_blocks([values[each] for each in nodes.written(node)]))
            for each in self._spent[node]:
                del values[each]
        self._count(router, routed)
        if single:
            _log.debug("these ops of a compiled graph run by themselves: %s", single)
            return single
        if sum(plan.weight for plan in [*self._plans.values()] if plan) > _MOST_LAUNCHES:
            self._plans.clear()
        try:
            results = [values[node] for node in self._outputs]
            self._plans[key] = GraphPlan(capture, arguments, results, origins)
        except Unplannable:
            _log.debug("a part of a compiled graph runs op by op", exc_info=True)
            self._plans[key] = None
        if capture.is_provisional:
            builders.when_idle(lambda: self._plans.pop(key, None))
        if capture.constants:
            current().pool.caches[id(self._plans)] = self._plans
        return ()

    def _verify(self, plan: GraphPlan, call: Call, values: Values, router: Router) -> list[Any]:
        inputs = self._steady + self._others

        def one_by_one(given: list[Any]) -> list[Any]:
            copies = dict(zip(inputs, given, strict=True))
            self._one_by_one(copies)
            return [copies[node] for node in self._outputs]

        targets = {each for node in self.nodes for each in nodes.written(node)}
        written = [i for i, node in enumerate(inputs) if node in targets]
        given = [values[node] for node in inputs]
        results, is_right = checking.checked(
            router, given, written, lambda: plan.run(call), one_by_one
        )
        if is_right:
            self._verified.add(plan)
        else:
            self._plans[call.key] = None
        return results

    def _count(self, router: Router | None, routed: Sequence[Any] = ()) -> None:
        """Tells the report of the ops that the tracer has not seen."""
        if router is None or not router.options.trace:
            return
        calls = self._calls - collections.Counter(routed) if routed else self._calls
        phase, tally_of = with_phase(0), router.native_tally
        for op, count in calls.items():
            tally = tally_of(op)
            tally.calls += count
            tally.phases |= phase


def _is_steady(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and not value.is_cpu and not aot.is_symbolic(node)


def _origin(node: Node, inputs: Values, positions: Mapping[int, int]) -> Origin:
    """`positions` has each argument's, by its id."""
    is_detached = False
    for view, base in itertools.pairwise(rewriting.lineage(node)):
        is_detached |= view.target is torch.ops.aten.detach.default
        if base in inputs:
            index: Any = view.args[1] if view.target is operator.getitem else None
            viewed = inputs[base] if index is None else inputs[base][index]
            return Origin(positions.get(id(viewed)), is_detached)
    return Origin(None, False)


def _blocks(values: list[Any]) -> list[int]:
    return [block_of(tensor).serial for tensor in tensors_in(values) if not tensor.is_cpu]


@contextmanager
def _recorded(capture: Capture, node: Node, router: Router | None) -> Iterator[None]:
    """It also keeps the tracer out, whose backups of arguments would be recorded."""
    outer = traced.call
    if router is not None and isinstance(node.target, Op):
        traced.call = TracedCall(node.target, router)
    state.recording = capture
    try:
        yield
    finally:
        state.recording, traced.call = None, outer
