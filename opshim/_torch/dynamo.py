"""Dynamo's private seams: which frames it takes, and which compiler their graphs go to.

Nothing here imports Dynamo, which takes longer than importing torch. Each change waits for it.
"""

import builtins
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from importlib import import_module
from importlib.metadata import EntryPoint
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from opshim._base.package import FOLDER
from opshim._base.patches import around, record, replace
from opshim._torch.imports import on_import

#: Older releases compile nothing under a dispatch mode, and cannot skip a frame just once.
SUPPORTED = torch.__version__ >= "2.11"
Compiler = Callable[..., Callable[..., Any]]

_log = logging.getLogger(__name__)
_MOST_TRIES = 3
_OWN_FILES = str(FOLDER / "_")[:-1]
# These call the user's code, which is still to be compiled.
_RELAYS = tuple(
    str(FOLDER / name)
    for name in ("_base/wrappers.py", "session/patching.py", "script/adoption.py")
)


class Uncompilable(BaseException):
    """Ends the compilation of a frame. Dynamo would catch an `Exception`, and trace on."""


class Postponed(Uncompilable):
    """The frame runs eagerly this time, and is tried again a few times."""


def when_imported(stack: ExitStack, install: Callable[[ExitStack, Any], None]) -> None:
    """Calls `install` with Dynamo and a stack for its changes, which closes with `stack`."""
    late = stack.enter_context(ExitStack())
    on_import(stack, ["torch._dynamo"], lambda dynamo: install(late, dynamo))


def _skipped(dynamo: Any, *, for_good: bool) -> Any:
    """Dynamo's verdict that a frame runs eagerly, with all that it calls."""
    never = dynamo.types.FrameAction.SKIP
    return dynamo.types.ConvertFrameReturn(dynamo.types.FrameExecStrategy(never, never), for_good)


def _skipped_alone(dynamo: Any) -> Any:
    return dynamo.types.ConvertFrameReturn()


def skip_own_frames(stack: ExitStack) -> None:
    """After a graph break, Dynamo would compile the Python kernels that an op calls."""

    def install(late: ExitStack, dynamo: Any) -> None:
        @around(late, dynamo.convert_frame.CatchErrorsWrapper, "__call__")
        def convert(original: Any, self: Any, frame: Any, *rest: Any) -> Any:
            file = frame.f_code.co_filename
            if file.startswith(_RELAYS):
                return _skipped_alone(dynamo)
            if file.startswith(_OWN_FILES):
                return _skipped(dynamo, for_good=True)
            return original(self, frame, *rest)

    when_imported(stack, install)


def name_backend(stack: ExitStack, name: str, compiler: str) -> None:
    """Does what the package's entry point does, for a checkout that is not installed."""

    def install(late: ExitStack, dynamo: Any) -> None:
        known = dynamo.backends.registry._BACKENDS
        known.setdefault(name, EntryPoint(name, compiler, "torch_dynamo_backends"))
        record(late, f"torch.compile's backend {name}", known.pop, name)

    when_imported(stack, install)


def replace_inductor(stack: ExitStack, wanted: Callable[[GraphModule], bool], by: Compiler) -> None:
    @around(stack, torch._TorchCompileInductorWrapper, "__call__")
    def compile_graph(original: Any, self: Any, graph: GraphModule, *rest: Any, **more: Any) -> Any:
        if wanted(graph):
            return by(graph, *rest)
        # The device draws its seeds from the CPU's generator, which must move on as in eager mode.
        with import_module("torch._inductor.config").patch(fallback_random=True):
            return original(self, graph, *rest, **more)


def fall_back_to_eager(
    stack: ExitStack,
    vet: Callable[[Tensor], None],
    may_ignore: Callable[[BaseException], None],
    tell: Callable[[CodeType, BaseException], None],
) -> None:
    """Until `stack` closes, a frame that fails to compile runs eagerly, and `tell` hears why.

    `vet` sees each tensor of a frame, and may raise `Uncompilable`. `may_ignore` sees each error
    that Dynamo has wrapped, and raises one that must reach the user.
    """
    failed: set[CodeType] = set()
    tries: Counter[CodeType] = Counter()

    def install(late: ExitStack, dynamo: Any) -> None:
        @around(late, dynamo.convert_frame.CatchErrorsWrapper, "__call__")
        def convert(original: Any, self: Any, frame: Any, *rest: Any) -> Any:
            code = frame.f_code
            if code not in failed:
                try:
                    return original(self, frame, *rest)
                except (Uncompilable, Exception) as error:
                    # An export has no eager form.
                    if not _is_optional(self) and not isinstance(error, Uncompilable):
                        raise
                    for cause in _causes(error):
                        may_ignore(cause)
                    tries[code] += 1
                    _log.debug("%s was not compiled", code.co_name, exc_info=error)
                    if not isinstance(error, Postponed) or tries[code] == _MOST_TRIES:
                        failed.add(code)
                        tell(code, getattr(error, "inner_exception", error))
            _excuse_fullgraph(dynamo)
            return _skipped(dynamo, for_good=False)

        @around(late, dynamo.variables.builder.VariableBuilder, "wrap_tensor")
        def wrap_tensor(original: Any, self: Any, tensor: Tensor) -> Any:
            vet(tensor)
            return original(self, tensor)

        @around(late, dynamo.output_graph.OutputGraph, "call_user_compiler")
        def call_compiler(original: Any, self: Any, graph: GraphModule, *rest: Any) -> Any:
            for tensor in tensors_of(graph):
                vet(tensor)
            return original(self, graph, *rest)

    when_imported(stack, install)


def postpone(stack: ExitStack, is_unsettled: Callable[[Tensor], bool]) -> None:
    """Inside `fall_back_to_eager`, compile no frame while it has such a tensor."""

    def install(late: ExitStack, dynamo: Any) -> None:
        @around(late, dynamo.variables.builder.VariableBuilder, "wrap_tensor")
        def wrap_tensor(original: Any, self: Any, tensor: Tensor) -> Any:
            if is_unsettled(tensor):
                raise Postponed("it uses a weight that stays on the CPU")
            return original(self, tensor)

    if SUPPORTED:
        when_imported(stack, install)


def compile_all_modules(stack: ExitStack, call: Callable[..., Any]) -> None:
    """Makes `call` what `Module.compile` would have set, for each module that has none."""
    replace(stack, torch.nn.Module, "_compiled_call_impl", call)


def call_uncompiled(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def module_caller(kind: type, backend: str) -> Callable[..., Any]:
    """A compiled `call_uncompiled` with code of its own, which is not taken for opshim's."""
    code = call_uncompiled.__code__.replace(co_filename="<compiled model>", co_name=kind.__name__)
    names = {"__name__": "compiled_model", "__builtins__": vars(builtins)}
    return torch.compile(FunctionType(code, names), backend=backend)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def _is_optional(converter: Any) -> bool:
    is_export = getattr(converter._torchdynamo_orig_backend, "_export", False)
    return not (is_export or torch.compiler.is_exporting())


def _excuse_fullgraph(dynamo: Any) -> None:
    """With `fullgraph=True`, torch raises after a call in which it has compiled no frame."""
    swap = getattr(dynamo.eval_frame, "set_fullgraph_compiled_frame_count", None)
    if swap is not None:
        count = swap(-1)
        swap(count or 1)


def tensors_of(graph: GraphModule) -> list[Tensor]:
    """The fake tensors that Dynamo saw at the nodes of a graph."""
    values = [node.meta.get("example_value") for node in graph.graph.nodes]
    flat = [x for value in values for x in (value if isinstance(value, (tuple, list)) else [value])]
    return [value for value in flat if isinstance(value, Tensor)]
