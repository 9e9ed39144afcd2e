"""A call on copies above autograd, which follows the tensors there and back."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import UnsupportedOpError
from opshim._torch.arguments import (
    CPU,
    accelerator_in,
    memory_id,
    tensors_in,
    with_tensors_for_numbers,
    written_tensors,
)
from opshim._torch.identity import version_of, without_subclasses
from opshim._torch.layouts import memory_ids
from opshim._torch.modes import (
    Mode,
    count_versions,
    honour_lazy_bits,
    without_modes,
    without_torch_function,
)
from opshim._torch.ops import Op
from opshim.impls.host import transfer
from opshim.impls.host.call import Change, HostCall

Move = Callable[[Tensor, torch.device], Tensor]
Reporting = Callable[[], AbstractContextManager[Any]]


class _WriteWatcher(Mode):
    """Tells `note` which of `tensors` an op is about to write, directly or through any alias.

    `note` also learns whether the op works through lists, one entry after another. A torch
    function has no schema to say what it writes, but each op that it dispatches has one.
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


class DifferentiableCall(HostCall):
    """For an op or any other torch function. Running it writes back whatever it wrote."""

    def __init__(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], fetch: Change, move: Move = Tensor.to
    ) -> None:
        super().__init__(args, kwargs, fetch)
        self._move, self._given = move, tensors_in((*args, *kwargs.values()))
        #: The arguments that the call wrote to, once it has run.
        self.written: list[Tensor] = []

    def run(self, function: Callable[..., Any]) -> Any:
        used = tensors_in((*self.args, *self.kwargs.values()))
        originals = {id(copy): tensor for tensor, copy in self.copies.values()}
        with without_subclasses():
            copies = [copy for _, copy in self.copies.values()]
            before = {id(t): (t.grad_fn, version_of(t), memory_id(t)) for t in copies}
        written: dict[int, Tensor] = {}

        def note(targets: list[Tensor], in_turn: bool) -> None:
            written.update((id(t), originals.get(id(t), t)) for t in targets)
            self._refuse_overlap(list(written.values()), in_turn)

        if isinstance(function, Op):
            in_turn = bool(self.args) and isinstance(self.args[0], list)
            note(written_tensors(function, self.args, self.kwargs), in_turn)
            result = super().run(function)
        else:
            with _WriteWatcher(used, note):
                result = super().run(function)

        with without_subclasses():
            for copy in copies:
                _, version, memory = before[id(copy)]
                now = memory_id(copy)
                if now != memory and any(t is not copy and memory_id(t) == now for t in used):
                    raise UnsupportedOpError("tensors on two devices cannot share their memory")
                if version_of(copy) != version:
                    # Under `vmap` or `grad` the dispatcher sees other tensors than the caller's.
                    written[id(copy)] = originals[id(copy)]

        def store(tensor: Tensor, copy: Tensor) -> None:
            # A write that autograd did not record, as to running statistics, stays unrecorded.
            with torch.set_grad_enabled(copy.grad_fn is not before[id(copy)][0]):
                if tensor.shape != copy.shape:
                    tensor.resize_(copy.shape)
                tensor.copy_(self._move(copy, tensor.device))

        self.written = list(written.values())
        self.write_back(self.written, store)
        return result

    def _refuse_overlap(self, written: list[Tensor], in_turn: bool) -> None:
        """Copies are apart, so one would undo, or with `in_turn` miss, what another is given."""
        for tensor in written:
            for other in self._given if in_turn else written:
                is_copied = id(tensor) in self.copies or id(other) in self.copies
                if is_copied and other is not tensor and transfer.overlap(tensor, other):
                    raise UnsupportedOpError(
                        "this call has to run on copies, and writes to memory that two of its "
                        "arguments share. Clone one of them, or make a call for each."
                    )


def run(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], move: Move = Tensor.to) -> Any:
    """The op on the CPU, with its results back on the device."""
    device = accelerator_in(args, kwargs) or CPU
    call = DifferentiableCall(args, kwargs, lambda t: t if t.is_cpu else move(t, CPU), move)
    return call.results(call.run(op), lambda host: move(host, device))


class Transfer(torch.autograd.Function):
    """A plain copy to or from the host, made inside `reporting()`, in backward too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, to: torch.device, reporting: Reporting) -> Tensor:
        ctx.back = tensor.device, reporting
        with reporting(), without_modes():
            return transfer.to_host(tensor) if to.type == "cpu" else transfer.to_device(tensor, to)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return Transfer.apply(grads[0], *ctx.back), None, None
