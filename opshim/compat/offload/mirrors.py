"""Keeping a view that had to leave the device in step with the tensor that it views.

`view_as_complex(x)` on a device without complex numbers is a view of a host copy of `x`. That copy
is a mirror: it is refreshed before it is read, and written back after it is written.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from opshim._torch.arguments import has_storage, memory_id
from opshim._torch.identity import version_of
from opshim._torch.strides import place_of
from opshim.compare.saved import bits


class Mirror:
    """It hangs on the copy's storage, so it must not hold the copy: neither would be freed."""

    def __init__(self, origin: Tensor, host: Tensor) -> None:
        self._origin, self._strides = origin, host.stride()
        # `origin.data = other` or `origin.t_()` does not take a view along.
        self._memory = origin.detach()
        self.nbytes = host.nbytes
        self._version = version_of(origin)
        vars(host.untyped_storage())["mirror"] = self

    def refresh(self, view: Tensor) -> bool:
        """Bring in what was written on the device. Returns whether anything was."""
        host = self._host(view)
        if self._version != version_of(self._origin):
            self._copy(host, self._origin, host.requires_grad)
            return True
        # No version counts a write through `.data`, to running statistics or in inference mode.
        current = self._origin.detach().cpu()
        if torch.equal(bits(current), bits(host.detach())):
            return False
        with torch.inference_mode(host.is_inference()):
            host.data.copy_(current)
        return True

    def write_back(self, view: Tensor) -> None:
        host = self._host(view)
        self._copy(self._origin, host, host.requires_grad)

    def _copy(self, target: Tensor, source: Tensor, differentiable: bool) -> None:
        with torch.inference_mode(target.is_inference()), torch.set_grad_enabled(differentiable):
            target.copy_(source.to(target.device))
        self._version = version_of(self._origin)

    def _host(self, view: Tensor) -> Tensor:
        """The whole copy. Only as the view's own base does it carry gradients."""
        if _place(self._origin) != _place(self._memory):
            self._origin = self._memory
        base, origin = view._base, self._origin
        is_whole = base is not None and (base.dtype, base.shape) == (origin.dtype, origin.shape)
        if base is not None and is_whole and torch.is_grad_enabled():
            return base
        host = torch.empty(0, dtype=origin.dtype, device="cpu")
        return host.set_(view.untyped_storage(), 0, origin.shape, self._strides)


def _place(tensor: Tensor) -> tuple[object, ...]:
    return memory_id(tensor), *place_of(tensor)


def mirrors_of(tensors: Iterable[Tensor]) -> Iterator[tuple[Mirror, Tensor]]:
    for tensor in tensors:
        if tensor.is_cpu and has_storage(tensor) and "mirror" in vars(tensor.untyped_storage()):
            yield vars(tensor.untyped_storage())["mirror"], tensor
