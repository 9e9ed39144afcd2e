"""Running what `torch.compile` and `inference_mode` wrap in their plainer forms."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch

from opshim._base.errors import raise_if_signalled
from opshim._base.patches import around, record


def run_compiled_code_eagerly(stack: ExitStack, notify: Callable[[], None]) -> None:
    """Skip compilation, and `notify` at each call that would have compiled. Imports no dynamo."""
    late = stack.enter_context(ExitStack())

    @cache
    def switch_off() -> None:
        frames: Any = sys.modules["torch._dynamo.eval_frame"]
        has_stances = hasattr(frames, "DynamoStance")
        if has_stances:
            prior = frames._set_stance(frames.DynamoStance("force_eager"))
            record(late, "torch.compile's stance", frames._set_stance, prior)

        @around(late, frames, "_callback_from_stance" if has_stances else "set_eval_frame")
        def choose(original: Any, callback: Any) -> Any:
            if callable(callback):
                notify()
                callback = None
            return original(callback)

    def on_compile(original: Any, *args: Any, **kwargs: Any) -> None:
        import torch._dynamo  # noqa: F401 (`torch.compile` is about to import it anyway)

        switch_off()
        original(*args, **kwargs)

    if "torch._dynamo.eval_frame" in sys.modules:
        switch_off()
    for backend in (torch._TorchCompileInductorWrapper, torch._TorchCompileWrapper):
        around(stack, backend, "__init__")(on_compile)


def weaken_inference_mode(stack: ExitStack, needed: Callable[[], bool]) -> None:
    """Make `inference_mode` act as `no_grad`, if `needed()` says so when it is entered."""

    @around(stack, torch.inference_mode, "__enter__")
    def enter(original: Any, self: Any) -> None:
        if not (self.mode and needed()):
            return original(self)
        self._inference_mode_context = torch.no_grad()
        return self._inference_mode_context.__enter__()


def on_inference_mode(stack: ExitStack, callback: Callable[[], None]) -> None:
    @around(stack, torch.inference_mode, "__enter__")
    def enter(original: Any, self: Any) -> None:
        if self.mode:
            callback()
        return original(self)


def can_view_in_inference_mode(device: torch.device) -> bool:
    """Opaque tensors cannot, which shows as "Cannot set version_counter for inference tensor"."""
    with torch._C._InferenceMode(False):
        ordinary = torch.empty(1, dtype=torch.float32, device=device)
    try:
        with torch._C._InferenceMode(True):
            ordinary.view(1, 1)
    except RuntimeError as error:
        raise_if_signalled(error)
        return False
    return True
