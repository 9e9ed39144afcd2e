"""Checks the kernels that change where a tensor's elements lie, and not their values."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import Declined
from opshim._torch.ops import Op
from opshim._torch.schema import describe
from opshim._torch.strides import span
from opshim.impls import structural


def is_geometric(op: Op) -> bool:
    """Whether it is a view or a resize that opshim could serve in the backend's place."""
    is_resize = op.name() == "aten::resize_"
    return is_resize or (describe(op).is_view and structural.find(op) is not None)


class GeometryReference:
    """Like `verify.reference.Reference`, for shape, strides and offset."""

    only_inaccurate = False

    def __init__(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._tensor: Tensor = args[0]
        self._before = self._tensor.shape, self._tensor.stride(), self._tensor.storage_offset()
        size = int(self._tensor.storage_offset()) + span(self._tensor)
        model = torch.empty(size, dtype=self._tensor.dtype, device="cpu").as_strided(*self._before)
        try:
            self._expected = _layout(op(model, *args[1:], **kwargs))
        except RuntimeError as error:
            # The view may reach into parts of the real storage that the model does not have.
            raise Declined(str(error)) from None

    def difference(self, result: Tensor) -> str | None:
        actual = _layout(result)
        return (
            None if actual == self._expected else f"{actual} where the CPU gives {self._expected}"
        )

    def restore(self) -> None:
        self._tensor.as_strided_(*self._before)


def _layout(tensor: Tensor) -> str:
    if not tensor.numel():
        return f"shape {list(tensor.shape)}"
    strides = [step * (n > 1) for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return f"shape {list(tensor.shape)}, strides {strides}, offset {tensor.storage_offset()}"
