"""What replacing torch's own functions, for a script that names another device, relies on."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.jit._builtins
import torch.utils._device
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _pytree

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


#: The mode behind `with torch.device(...)` and `torch.set_default_device`.
DeviceContext = torch.utils._device.DeviceContext


def is_active(mode: TorchFunctionMode) -> bool:
    return mode in _get_current_function_mode_stack()


def withdraw(mode: TorchFunctionMode) -> bool:
    """Take a mode off this thread's stack, wherever it stands. False if it is not there."""
    modes = _get_current_function_mode_stack()
    for _ in modes:
        torch._C._pop_torch_function_stack()
    for other in modes:
        if other is not mode:
            torch._C._push_on_torch_function_stack(other)
    return mode in modes


def own_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    """A module's parameters, buffers and plain tensor attributes, without its children's."""
    values = (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
    return [value for value in values if isinstance(value, torch.Tensor)]


def map_tree(change: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """`tree` with each tensor replaced, through every container that torch knows."""

    def one(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):
            # Its batch sizes must stay on the CPU.
            data, sizes, *orders = leaf
            return PackedSequence(change(data), sizes, *map(one, orders))
        return change(leaf) if isinstance(leaf, torch.Tensor) else leaf

    return _pytree.tree_map(one, tree, is_leaf=lambda node: isinstance(node, PackedSequence))
