"""Libraries that judge the accelerator by more than what torch tells them."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from opshim._base.patches import around, replace
from opshim._torch.imports import on_import

_LIGHTNING_CONNECTORS = {
    "pytorch_lightning.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "lightning.pytorch.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "lightning_fabric.connector": "_Connector",
    "lightning.fabric.connector": "_Connector",
}
_ASK_FOR_TF32 = ("transformers.utils", "transformers.training_args")


def install(stack: ExitStack, device: torch.device) -> None:
    # The name under which libraries see the chosen device.
    shown = device.type if device.type in ("mps", "xpu", "cpu") else "cuda"

    def connect(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if kwargs.get("accelerator") in ("mps", "cuda", "gpu") and shown != "xpu":
            kwargs["accelerator"] = shown
        original(*args, **kwargs)

    def lightning(module: Any) -> None:
        if connector := getattr(module, _LIGHTNING_CONNECTORS[module.__name__], None):
            around(stack, connector, "__init__")(connect)

    def select(original: Callable[..., Any], device: Any = "", *args: Any, **kwargs: Any) -> Any:
        # Asked for MPS where there is none, it would take the CPU without a word.
        return original("0" if str(device) in ("mps", "mps:0") else device, *args, **kwargs)

    def ultralytics(module: Any) -> None:
        around(stack, module, "select_device")(select)

    def transformers(module: Any) -> None:
        # It wants a CUDA build and a recent card for `tf32=True`, which float32 always honours.
        replace(stack, module, "is_torch_tf32_available", lambda: True)

    on_import(stack, _LIGHTNING_CONNECTORS, lightning)
    if shown == "cuda":
        on_import(stack, ["ultralytics.utils.torch_utils"], ultralytics)
    if device.type != "cuda":
        on_import(stack, _ASK_FOR_TF32, transformers)
