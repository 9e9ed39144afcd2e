"""`torch.compile` for the OpenCL device. docs/compile.md describes how a graph runs."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from opshim._torch import dynamo
from opshim.devices.opencl import DEVICE_TYPE
from opshim.routing import Router

#: While a patch is open, it holds what stands for the router of the running code.
routers: list[Router] = []


def is_for_the_device(graph: GraphModule) -> bool:
    return any(tensor.device.type == DEVICE_TYPE for tensor in dynamo.tensors_of(graph))


def backend(graph: GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """`backend="opshim"`. Inductor's modes and options mean nothing here, and are accepted."""
    if not is_for_the_device(graph):
        return graph.forward
    # These import Dynamo and the kernels, which a program that compiles nothing need not wait for.
    from opshim._torch import aot
    from opshim.compiler import graphs, rewriting

    def lower(part: GraphModule) -> graphs.CompiledGraph:
        rewriting.finish(part)
        return graphs.CompiledGraph(part, lambda: routers[-1] if routers else None)

    return aot.compile_with(graph, inputs, rewriting.prepare, lower)
