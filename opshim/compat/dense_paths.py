"""Steering torch away from sparse gradients, nested tensors and layouts that a device lacks."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from opshim._torch.arguments import map_tensors
from opshim._torch.dispatcher import IMPLICIT, Kernel, Kernels, has_kernel
from opshim._torch.layouts import holds_nested_tensors
from opshim._torch.schema import describe
from opshim.compat.offload.tensors import Offloader

aten = torch.ops.aten


def _group_norm(native: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Torch's composite refuses channels-last input, and its variance overflows in float16."""
    x, weight = args[0].contiguous(), args[1]
    if x.dtype is not torch.float16:
        return native(x, *args[1:], **kwargs)
    y, mean, rstd = native(*map_tensors(Tensor.float, (x, *args[1:])), **kwargs)
    kept = x.dtype if weight is None else weight.dtype
    return y.to(x.dtype), mean.to(kept), rstd.to(kept)


def install(stack: ExitStack, offloader: Offloader) -> None:
    kernels, backend = Kernels(stack), offloader.router.backend
    if not holds_nested_tensors(backend.key):
        # `nn.TransformerEncoder` asks this before it packs a padded batch.
        kernels.override(
            "aten::_nested_tensor_from_mask_left_aligned", backend.key, lambda *_: False
        )
    if not has_kernel(aten.native_group_norm.default.name(), backend.key):
        kernels.intercept(aten.native_group_norm.default, backend.key, _group_norm)
    if not offloader.limits.sparse:
        return

    # A sparse gradient would have to stay on the CPU, and autograd wants it beside its weight.
    text = "Embeddings with sparse=True got dense gradients on the device."

    def dense_gradient(*args: Any) -> Tensor:
        offloader.router.recorder.note(text)
        return aten.embedding_dense_backward(*args)

    bag_backward = aten._embedding_bag_backward.default
    position = describe(bag_backward).names.index("sparse")

    def never_sparse(native: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args[position]:
            offloader.router.recorder.note(text)
        return native(*args[:position], False, *args[position + 1 :], **kwargs)

    for key in (backend.key, "Autograd" + backend.key):
        kernels.override("aten::embedding_sparse_backward", key, dense_gradient)
    # As a composite, in older releases, it ends in the op above.
    if not has_kernel(bag_backward.name(), IMPLICIT):
        kernels.intercept(bag_backward, backend.key, never_sparse)
