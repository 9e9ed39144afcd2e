"""The tensors in a module, and in the containers that a module takes and returns."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree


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
