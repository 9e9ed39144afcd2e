"""A captured graph as a sequence of segments, with the ops that no plan can hold between them."""

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from opshim._torch import aot
from opshim._torch.autocast import outside_autocast
from opshim._torch.modes import without_torch_function
from opshim.compiler import nodes
from opshim.compiler.segments import Segment
from opshim.routing import Router

# Fewer nodes than this do not repay the cost of a segment.
_SHORTEST = 16


class CompiledGraph:
    def __init__(self, module: GraphModule, current_router: Callable[[], Router | None]) -> None:
        graph = module.graph
        self._current_router = current_router
        self._inputs = [node for node in graph.nodes if node.op == "placeholder"]
        self._constants = {
            node: operator.attrgetter(node.target)(module)
            for node in graph.nodes
            if node.op == "get_attr"
        }
        self._outputs = graph.output_node().args[0]
        self._work = _host_first([node for node in graph.nodes if node.op == "call_function"])
        last = {each: node for node in self._work for each in (node, *node.all_input_nodes)}
        for each in graph.output_node().all_input_nodes:
            last.pop(each, None)
        #: The values that each node is the last to need.
        self._spent: dict[Node, list[Node]] = {node: [] for node in self._work}
        for each, node in last.items():
            self._spent[node].append(each)
        self._single = {node for node in self._work if not nodes.may_be_replayed(node)}
        self._varying = _varying_minority(self._work)
        self._segments: list[Segment] = []
        self._lock = threading.Lock()
        self._divide(())

    def _divide(self, single: Sequence[Node]) -> None:
        """Makes these nodes run by themselves from now on. Other segments keep their plans."""
        with self._lock:
            self._single.update(single)
            known = {segment.nodes: segment for segment in self._segments}
            runs = itertools.groupby(self._work, lambda n: (n in self._single, n in self._varying))
            parts = [(tuple(run), not is_single) for (is_single, _), run in runs]
            self._segments = [
                known[run]
                if run in known and known[run].is_planned == is_planned
                else Segment(run, self._spent, is_planned)
                for run, is_planned in parts
            ]

    @outside_autocast
    def __call__(self, args: list[Any]) -> Any:
        values = dict(zip(self._inputs, args, strict=True))
        values.update(self._constants)
        args.clear()  # So that backward can free each saved tensor after its last use.
        router = self._current_router()
        with without_torch_function():
            for segment in self._segments:
                if single := segment.run(values, router):
                    self._divide(single)
        return list(map_arg(self._outputs, values.__getitem__))  # type: ignore[arg-type]


def _varying_minority(work: list[Node]) -> set[Node]:
    """The nodes that see a size which changes from call to call, if most nodes do not.

    In a language model's decoding only attention sees the growing length. With that in segments
    of its own, the rest is replayed although no call is like the one before.
    """
    symbolic = functools.cache(aot.is_symbolic)
    places = [i for i, n in enumerate(work) if any(map(symbolic, (n, *n.all_input_nodes)))]
    found = {work[i] for i in places}
    for first, last in itertools.pairwise(places):
        found.update(work[first:last] if last - first < _SHORTEST else ())
    return found if 2 * len(found) < len(work) else set()


def _host_first(work: list[Node]) -> list[Node]:
    """Each op on the CPU would end a segment, so those that can are moved out of the way."""
    on_cpu = (n for n in work[0].graph.nodes if n.op != "call_function") if work else ()
    ready = {n for n in on_cpu if isinstance(v := n.meta.get("val"), Tensor) and v.is_cpu}
    first = []
    for node in work:
        if nodes.can_go_first(node, ready):
            ready.add(node)
            first.append(node)
    return first + [node for node in work if node not in ready]
