"""Where in the user's program an op is called: its phase, module and source line."""

import os
import re
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from enum import Enum
from functools import cache, wraps
from itertools import islice, pairwise
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from opshim._base.package import FOLDER
from opshim._base.patches import record
from opshim._base.sources import is_installed, is_standard
from opshim._torch.modes import MODULE_CALL, graph_task

FORWARD, BACKWARD, OPTIMIZER, SAVE, LOAD = 1, 2, 4, 8, 16
PHASES = {FORWARD: "forward", BACKWARD: "backward", OPTIMIZER: "optimizer"}
IO = {SAVE: "save", LOAD: "load"}
# Clipping and unscaling gradients belong to the optimizer's step, though they run outside it.
_STEP_HELPERS = ("clip_grad.py", "grad_scaler.py")
# The functions of torch, safetensors and the training libraries that save or load weights.
_SAVING = re.compile(r"_?(legacy_)?save(_\w+)?|(get_)?state_dict|__reduce_ex__")
_LOADING = re.compile(r"_?(legacy_)?load(_\w+)?|from_pretrained")
_NOT_SAVING = ("save_for_backward", "save_for_forward")
_DEEPEST_LOOK = 48
# Code that Python or torch.fx generated has no file to look at.
_GENERATED = ("<frozen", "<string>", "<eval_with_key")


class _Stepping(threading.local):
    #: The function that runs the optimizer step which this thread is in.
    code: CodeType | None = None


_stepping = _Stepping()


class _Owner(Enum):
    USER = "user"
    LIBRARY = "library"
    RUNTIME = "Python, torch or opshim"


class Place(NamedTuple):
    module: str
    line: str


def with_phase(phases: int) -> int:
    """The set of phases, as bits, with the present one added."""
    if graph_task() != -1:
        return phases | BACKWARD
    guess = FORWARD if _stepping.code is None else OPTIMIZER
    return phases if phases & guess else phases | _phase_by_stack()


def _phase_by_stack() -> int:
    if _stepping.code is not None:
        if any(frame.f_code is _stepping.code for frame in _frames()):
            return OPTIMIZER
        _stepping.code = None  # The step raised, so its closing hook never ran.
    for frame in islice(_frames(), _DEEPEST_LOOK):
        code = frame.f_code
        if code is MODULE_CALL:
            break
        if phase := _phase_of(code.co_filename, code.co_name):
            return phase
    return FORWARD


@cache
def _phase_of(filename: str, function: str) -> int:
    """The phase that a function stands for, or 0."""
    if filename.endswith(_STEP_HELPERS) and function != "scale":
        return OPTIMIZER
    # The user's own `load_batch` may do anything, and so may opshim's helpers.
    if _owner(filename) is _Owner.USER or filename.startswith(f"{FOLDER}{os.sep}"):
        return 0
    if _SAVING.fullmatch(function) and function not in _NOT_SAVING:
        return SAVE
    # `model.to(device)` loads the weights too.
    moves_weights = function == "_apply" and filename == MODULE_CALL.co_filename
    return LOAD if moves_weights or _LOADING.fullmatch(function) else 0


def follow_optimizers(stack: ExitStack) -> None:
    def before(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():  # There is no frame to look at.
            return None
        _stepping.code = sys._getframe(1).f_code
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": _outside_the_step(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], _outside_the_step(args[1]), *args[2:]), kwargs
        return None

    def after(*_: Any) -> None:
        _stepping.code = None

    record(stack, "optimizer step pre-hook", register_optimizer_step_pre_hook(before).remove)
    record(stack, "optimizer step post-hook", register_optimizer_step_post_hook(after).remove)


def _outside_the_step(closure: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(closure)
    def run(*args: Any, **kwargs: Any) -> Any:
        code, _stepping.code = _stepping.code, None
        try:
            return closure(*args, **kwargs)
        finally:
            _stepping.code = code

    return run


def place() -> Place:
    """The module that is running, such as `Net.blocks.0.norm`, and the user's nearest line.

    An installed library's line stands in only where none of the user's code is running.
    """
    lines: dict[_Owner, str] = {}
    modules = []
    for frame in _frames():
        code = frame.f_code
        if code is MODULE_CALL:
            modules.append(frame.f_locals["self"])
        elif (owner := _owner(code.co_filename)) not in lines:
            lines[owner] = f"{code.co_filename}:{frame.f_lineno}"
    line = lines.get(_Owner.USER) or lines.get(_Owner.LIBRARY, "")
    modules.reverse()
    names = [type(module).__name__ for module in modules[:1]]
    names += [_name_within(parent, child) for parent, child in pairwise(modules)]
    return Place(".".join(filter(None, names)), line)


def _frames() -> Iterator[FrameType]:
    frame = sys._getframe(1).f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def main_script() -> str:
    """The user's file that this process runs. Empty in a notebook, or under a tool like pytest."""
    path = getattr(sys.modules.get("__main__"), "__file__", None)
    is_script = isinstance(path, str) and path.endswith((".py", ".pyw"))
    return str(path) if is_script and _owner(path) is _Owner.USER else ""


@cache
def _owner(filename: str) -> _Owner:
    # Launchers such as `opshim` and `pytest` are in the scripts folder.
    runtime = FOLDER, os.path.dirname(torch.__file__), sysconfig.get_path("scripts")
    if filename.startswith((*(f"{folder}{os.sep}" for folder in runtime), *_GENERATED)):
        return _Owner.RUNTIME
    if is_installed(filename):
        return _Owner.LIBRARY
    return _Owner.RUNTIME if is_standard(filename) else _Owner.USER


def _name_within(parent: nn.Module, child: nn.Module) -> str:
    # Breadth first: the child is nearly always direct, or in a list that is.
    queue, seen = deque([("", parent)]), {id(parent)}
    while queue:
        path, module = queue.popleft()
        if module is child:
            return path[1:]
        for name, part in module.named_children():
            if id(part) not in seen:
                seen.add(id(part))
                queue.append((f"{path}.{name}", part))
    return type(child).__name__
