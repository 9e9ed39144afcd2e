"""Attention in one kernel for each direction (flash.cl), for float32 on a GPU."""

import struct

import torch
from torch import Tensor

from opshim.impls.opencl.products.attention import Attention
from opshim.impls.opencl.products.contraction import ceil_div
from opshim.impls.opencl.products.matrices import strides_of, vector_width
from opshim.impls.opencl.products.schedules import TRIANGLE_REACH
from opshim.impls.opencl.runtime.api import Declined, limits, program

_SHAPE = struct.Struct("28i")
_BLOCK, _ITEMS = 64, 128
_LOCAL_BYTES = {32: 37_000, 16: 28_200}  # for each DEPTH
_FEWEST_QUERIES = 16


def suits(call: Attention) -> bool:
    device = limits()
    return (
        not device.is_cpu
        and call.kept is None
        and device.max_group >= _ITEMS
        and _depth() > 0
        and call.query.dtype is torch.float32
        and call.query.shape[2] >= _FEWEST_QUERIES
        and call.query.shape[3] <= device.family.attention_features
        and all(vector_width(x, 3) == 4 for x in (call.query, call.key, call.value))
    )


def _depth() -> int:
    device = limits()
    fitting = (depth for depth, size in _LOCAL_BYTES.items() if size <= device.local_bytes)
    return min(max(fitting, default=0), device.family.attention_depth)


class Flash(Attention):
    def _attend(self, out: Tensor, logsumexp: Tensor) -> None:
        self._launch("attend_forward", self.query, (out,), logsumexp)

    def _attend_backward(
        self, grad: Tensor, logsumexp: Tensor, expected: Tensor, of_key: Tensor, of_value: Tensor
    ) -> Tensor:
        if vector_width(grad, 3) != 4:
            grad = grad.clone(memory_format=torch.contiguous_format)
        slopes = self._empty_scores()
        matrices = (grad, of_key, of_value)
        self._launch("attend_backward", self.key, matrices, logsumexp, expected, slopes)
        return slopes

    def _room(self) -> int:
        return 2 * super()._room()  # there are slopes to hold, but no weights

    def _forward_room(self) -> int:
        return self.query.shape[0] * self.query.shape[1]

    def _launch(self, name: str, owned: Tensor, more: tuple[Tensor, ...], *dense: Tensor) -> None:
        samples, heads, queries, features = self.query.shape
        inputs, keys = (self.query, self.key, self.value), self.key.shape[2]
        if any(vector_width(x, 3) != 4 for x in more):
            raise Declined("the fused attention kernel takes aligned rows")
        mask = (0,) * 4 if self.mask is None else strides_of(self.mask)
        strides = [stride for x in inputs + more for stride in strides_of(x)[:3]]
        sizes = (heads, queries, keys, features, self.causal, self._pitch, mask[3], *mask[:3])
        shape = _SHAPE.pack(*sizes, *strides, *[0] * (18 - len(strides)))
        built = program(
            "products/flash.cl",
            FEATURE_BLOCKS=ceil_div(features, _BLOCK),
            REACH=TRIANGLE_REACH,
            DEPTH=_depth(),
            BUILD_OPTIONS=limits().family.attention_options,
        )
        groups = samples * heads * ceil_div(owned.shape[2], _BLOCK)
        arguments = (*inputs, self.mask, *more, *dense, float(self.scale), shape)
        effort = 4 * _BLOCK * max(queries, keys) * max(features, _BLOCK)
        built.launch(name, groups, _ITEMS, *arguments, effort=effort)
