"""Undoing a call that wrote to its arguments and then gave up."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from opshim._base.errors import raise_if_signalled
from opshim._torch.arguments import memory_id, tensors_in
from opshim._torch.ops import Op
from opshim._torch.schema import describe
from opshim.routing.state import serving

_log = logging.getLogger(__name__)


def at_risk(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that the call both reads and writes, so that it cannot simply run again."""
    schema = describe(op)
    if not schema.written or schema.is_inplace_view:
        return []
    values = schema.given(args, kwargs)
    risked = tensors_in([values.get(name) for name in schema.written if name not in schema.unread])
    if schema.unread:
        read = tensors_in([value for name, value in values.items() if name not in schema.unread])
        memories = set(map(memory_id, read))
        overwritten = tensors_in([values.get(name) for name in schema.unread])
        risked += [tensor for tensor in overwritten if memory_id(tensor) in memories]
    return risked


class Backup:
    """Copies of tensors, on their own device. `whole` is False if it could not make them."""

    def __init__(self, op: Op, tensors: list[Tensor]) -> None:
        self._op = op
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self.whole = True
        # These copies are opshim's, so the gaps that they fill on the device are not the model's.
        try:
            with serving(op, "backup"):
                self._pairs = [(tensor, tensor.clone()) for tensor in tensors]
        except Exception as error:
            raise_if_signalled(error)
            _log.debug("No backup could be made for %s", op._name, exc_info=True)
            self.whole = False  # There may be room for the call, yet none for a copy.

    def restore(self) -> None:
        with serving(self._op, "backup"):
            for tensor, saved in self._pairs:
                # An expanded tensor refuses every write, so the call cannot have changed it.
                if all(step or n < 2 for n, step in zip(saved.shape, tensor.stride(), strict=True)):
                    tensor.copy_(saved)
