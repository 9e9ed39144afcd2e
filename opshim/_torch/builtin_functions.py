"""Which of torch's built-in functions take a device, and keeping their wrappers scriptable."""

from contextlib import ExitStack
from typing import Any

import torch
import torch.jit._builtins

from opshim._base.patches import around, original_of


def device_taking_functions() -> list[tuple[Any, str]]:
    """The owner and name of each public function or tensor method with a `device=` keyword."""
    # These are written by hand in torch's Python bindings, so no schema lists them.
    names = {"asarray", "new", "new_tensor"}
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("aten::") and any(a.name == "device" for a in schema.arguments):
            names.add(schema.name.removeprefix("aten::"))
    found: list[tuple[Any, str]] = [(torch.nested, "nested_tensor")]
    for name in sorted(names - {"Generator", "to", "pin_memory", "is_pinned"}):
        if name.startswith("fft_"):
            found.append((torch.fft, name.removeprefix("fft_")))
        elif not name.startswith("_"):
            found.append((torch.Tensor if name.startswith("new") else torch, name))
    return [(owner, name) for owner, name in found if hasattr(owner, name)]


def keep_scriptable(stack: ExitStack) -> None:
    """Let TorchScript, which knows builtins by identity, compile calls to patched ones."""
    around(stack, torch.jit._builtins, "_find_builtin")(lambda find, fn: find(original_of(fn)))
