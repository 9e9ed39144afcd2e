"""`torch.compile` for the OpenCL device. docs/compile.md describes how a graph runs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from inspect import signature
from typing import Any

from torch.fx import GraphModule, Node
from torch.nn import functional as F

from opshim._torch import dynamo
from opshim.devices.opencl import DEVICE_TYPE
from opshim.routing import Router

_routers: list[Callable[[], Router]] = []


def install(stack: ExitStack, current_router: Callable[[], Router]) -> None:
    """Until `stack` closes, graphs on the device come here from the default backend too."""
    _routers.append(current_router)
    stack.callback(_routers.remove, current_router)
    dynamo.replace_inductor(stack, _is_ours, backend)


def _current_router() -> Router | None:
    return next((find() for find in _routers), None)


def _is_ours(graph: GraphModule) -> bool:
    # A model makes small constants on the CPU between graph breaks, and C++ is slow to build.
    return _is_for_the_device(graph) or not graph.graph.find_nodes(op="placeholder")


def _is_for_the_device(graph: GraphModule) -> bool:
    return any(tensor.device.type == DEVICE_TYPE for tensor in dynamo.tensors_of(graph))


def _is_better_as_it_is(node: Node) -> bool:
    # An optimizer's ops take whole lists in one launch. A functional graph copies each tensor back.
    if "_foreach_" in getattr(node.target, "__name__", ""):
        return True
    if node.target not in (F.embedding, F.embedding_bag):
        return False
    # A traced backward would give a dense gradient.
    return bool(signature(node.target).bind(*node.args, **node.kwargs).arguments.get("sparse"))


def backend(graph: GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """`backend="opshim"`. Inductor's modes and options mean nothing here, and are accepted."""
    if not _is_for_the_device(graph) or any(map(_is_better_as_it_is, graph.graph.nodes)):
        return graph.forward
    # These import Dynamo and the kernels, which a program that compiles nothing need not wait for.
    from opshim._torch import aot
    from opshim.compiler import aliasing, graphs, rewriting

    def lower(part: GraphModule) -> graphs.CompiledGraph:
        rewriting.finish(part)
        return graphs.CompiledGraph(part, _current_router)

    compiled, written = aot.compile_with(graph, inputs, rewriting.prepare, lower)
    return aliasing.guarded(compiled, graph.forward, written)
