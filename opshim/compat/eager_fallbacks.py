"""`torch.compile` and `inference_mode`, in their plainer forms where a backend lacks them."""

import warnings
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

    @cache
    def warn() -> None:
        warnings.warn(
            f"torch.compile cannot compile for {backend.name}, so under opshim.patch() compiled "
            "code runs eagerly. The results are the same.",
            stacklevel=4,
        )

    eager.weaken_inference_mode(stack, inference_mode_is_broken)
    eager.run_compiled_code_eagerly(stack, warn)
