"""Where in the user's program an op is called: its phase, module and source line."""

import os
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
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
from opshim._torch.modes import MODULE_CALL, graph_task

FORWARD, BACKWARD, OPTIMIZER = 1, 2, 4
PHASES = {FORWARD: "forward", BACKWARD: "backward", OPTIMIZER: "optimizer"}
# Clipping and unscaling gradients belong to the optimizer's step, though they run outside it.
_STEP_HELPERS = ("clip_grad.py", "grad_scaler.py")


class _Stepping(threading.local):
    #: The function that runs the optimizer step which this thread is in.
    code: CodeType | None = None


_stepping = _Stepping()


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
    for frame in islice(_frames(), 24):
        code = frame.f_code
        if code.co_filename.endswith(_STEP_HELPERS) and code.co_name != "scale":
            return OPTIMIZER
    return FORWARD


def follow_optimizers(stack: ExitStack) -> None:
    def before(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
    """The module that is running, such as `Net.blocks.0.norm`, and the user's nearest line."""
    line, modules = "", []
    for frame in _frames():
        if frame.f_code is MODULE_CALL:
            modules.append(frame.f_locals["self"])
        elif not line and _is_the_users(frame.f_code.co_filename):
            line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
    modules.reverse()
    names = [type(module).__name__ for module in modules[:1]]
    names += [_name_within(parent, child) for parent, child in pairwise(modules)]
    return Place(".".join(filter(None, names)), line)


def _frames() -> Iterator[FrameType]:
    frame = sys._getframe(1).f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


@cache
def _is_the_users(filename: str) -> bool:
    ours = f"{FOLDER}{os.sep}", os.path.dirname(torch.__file__) + os.sep
    if filename.startswith((*ours, "<frozen")):
        return False
    return "site-packages" in filename or not filename.startswith(sysconfig.get_path("stdlib"))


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
