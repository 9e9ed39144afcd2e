"""A run of a graph's nodes. It is recorded and fused once for each set of shapes, then replayed."""

import collections
import logging
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from opshim._base.bounded import BoundedDict
from opshim._torch.arguments import tensors_in
from opshim._torch.modes import without_modes
from opshim._torch.ops import Op
from opshim.compiler import checking, nodes
from opshim.compiler.nodes import Values
from opshim.impls.opencl.fusion.capture import Capture
from opshim.impls.opencl.fusion.plans import Call, GraphPlan, plan_store
from opshim.impls.opencl.runtime.context import state
from opshim.impls.opencl.runtime.memory import block_of
from opshim.impls.opencl.runtime.replay import Unplannable
from opshim.routing import Router
from opshim.routing.call_sites import with_phase
from opshim.routing.state import state as routing

_log = logging.getLogger(__name__)


class Segment:
    def __init__(
        self, run: tuple[Node, ...], spent: Mapping[Node, list[Node]], is_planned: bool
    ) -> None:
        self.nodes, self.is_planned, self._spent = run, is_planned, spent
        own, ended = set(run), {each for node in run for each in spent[node]}
        used = dict.fromkeys(each for node in run for each in node.all_input_nodes)
        self._inputs = [node for node in used if node not in own]
        self._consumed = [node for node in self._inputs if node in ended]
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
        options = router and router.options
        settings = options and (tuple(options.force.items()), options.added_faults, options.verify)
        try:
            call = Call([values[node] for node in self._inputs], settings)
        except Unplannable:
            return self._one_by_one(values)
        plan = self._plans.get(call.key, self)
        if type(plan) is GraphPlan:
            with without_modes():
                if router and router.options.verify and plan not in self._verified:
                    results = self._verify(plan, call, [values[n] for n in self._inputs], router)
                    self._drop_consumed(values)
                else:
                    self._drop_consumed(values)
                    results = plan.run(call)
            values.update(zip(self._outputs, results, strict=True))
            self._count(router)
            return ()
        # Recording costs several runs, and many shapes never come back. The very first usually
        # does, but `verify` must see each op before it is fused.
        is_first = not self._seen and not (options and options.verify)
        is_due = plan is self and (is_first or hash(call.key) in self._seen)
        self._seen.remember(hash(call.key), None)
        if is_due:
            with without_modes():
                return self._record(values, router, call)
        del call
        return self._one_by_one(values)

    def _drop_consumed(self, values: Values) -> None:
        for node in self._consumed:
            del values[node]

    def _verify(self, plan: GraphPlan, call: Call, inputs: list[Any], router: Router) -> list[Any]:
        def one_by_one(given: list[Any]) -> list[Any]:
            values = dict(zip(self._inputs, given, strict=True))
            self._one_by_one(values)
            return [values[node] for node in self._outputs]

        targets = {each for node in self.nodes for each in nodes.written(node)}
        written = [i for i, node in enumerate(self._inputs) if node in targets]
        results, is_right = checking.checked(
            router, inputs, written, lambda _: plan.run(call), one_by_one
        )
        if is_right:
            self._verified.add(plan)
        else:
            self._plans[call.key] = None
        return results

    def _one_by_one(self, values: Values) -> Sequence[Node]:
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
        arguments = call.release()
        capture, single, routed = Capture(), [], []
        state.recording = capture
        try:
            for node in self.nodes:
                gaps, capture.replayable = routing.gaps, True
                nodes.run(node, values)
                if routing.gaps != gaps:
                    routed.append(node.target)
                if routing.gaps != gaps or not capture.replayable:
                    single.append(node)
                written = tensors_in(values[each] for each in nodes.written(node))
                capture.end_op(block_of(each).serial for each in written if not each.is_cpu)
                del written
                for each in self._spent[node]:
                    del values[each]
        finally:
            state.recording = None
        self._count(router, routed)
        if single:
            _log.debug("these ops of a compiled graph run by themselves: %s", single)
            return single
        results = [values[node] for node in self._outputs]
        try:
            plan = GraphPlan(capture, arguments, results)
        except Unplannable as reason:
            _log.debug("a part of a compiled graph runs op by op: %r", reason)
            plan = None
        self._plans[call.key] = plan
        return ()

    def _count(self, router: Router | None, routed: Sequence[Any] = ()) -> None:
        """Tells the report of the ops that no dispatch mode has seen."""
        if router is None or not router.options.trace:
            return
        phase = with_phase(0)
        for op, count in (
            self._calls - collections.Counter(routed) if routed else self._calls
        ).items():
            tally = router.native_tally(op)
            tally.calls += count
            tally.phases |= phase


_AS_REPORTED = {torch.ops.aten.reshape.default: torch.ops.aten.view.default}
