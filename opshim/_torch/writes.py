"""What a torch function writes. It has no schema, but each op that it dispatches has one."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from opshim._torch.arguments import with_tensors_for_numbers, written_tensors
from opshim._torch.layouts import memory_ids
from opshim._torch.modes import Mode, count_versions, honour_lazy_bits, without_torch_function
from opshim._torch.ops import Op


class WriteWatcher(Mode):
    """Tells `note` which of `tensors` an op is about to write, directly or through any alias.

    `note` also learns whether the op works through lists, one entry after another.
    """

    def __init__(self, tensors: list[Tensor], note: Callable[[list[Tensor], bool], None]) -> None:
        super().__init__()
        self._tensors, self._note = tensors, note

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        honour_lazy_bits()
        kwargs = kwargs or {}
        if not isinstance(op, Op):
            return op(*args, **kwargs)
        with without_torch_function():
            if targets := written_tensors(op, args, kwargs):
                if in_turn := bool(args) and isinstance(args[0], list):
                    count_versions()
                self._note([t for target in targets for t in self._behind(target)], in_turn)
            return op(*with_tensors_for_numbers(op, args), **kwargs)

    def _behind(self, target: Tensor) -> list[Tensor]:
        if any(tensor is target for tensor in self._tensors):
            return [target]
        memory = memory_ids(target)
        return [tensor for tensor in self._tensors if memory & memory_ids(tensor)]
