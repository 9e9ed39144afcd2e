"""Keeping Transformers from looking for downloadable kernels for the device.

It looks whenever a pretrained model is loaded or switched between `train()` and `eval()`, and
raises for a device type that it does not know. No such kernel exists for an out-of-tree backend.
"""

from contextlib import ExitStack
from typing import Any

from opshim._base.patches import around
from opshim._torch.imports import on_import

_MODULE = "transformers.modeling_utils"


def install(stack: ExitStack, device_type: str) -> None:
    def kernelize(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if any(weight.device.type == device_type for weight in model.parameters()):
            return None
        return original(model, *args, **kwargs)

    def wrap(module: Any) -> None:
        if hasattr(module, "kernelize"):
            around(stack, module, "kernelize")(kernelize)

    on_import(stack, [_MODULE], wrap)
