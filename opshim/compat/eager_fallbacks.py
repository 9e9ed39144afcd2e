"""`inference_mode` as `no_grad`, where a backend lacks it."""

from contextlib import ExitStack
from functools import cache

from opshim._torch import eager
from opshim._torch.modes import without_modes
from opshim.backends.live import Backend


def install(stack: ExitStack, backend: Backend) -> None:
    @cache
    def inference_mode_is_broken() -> bool:
        if backend.is_embedded:
            return False
        usable = backend.spec.is_available()
        with without_modes():
            return usable and not eager.can_view_in_inference_mode(backend.device)

    eager.weaken_inference_mode(stack, inference_mode_is_broken)
