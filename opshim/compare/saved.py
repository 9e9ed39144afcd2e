"""A call's arguments as they were before it: what it did to them, and how to undo that."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import Declined
from opshim._torch.arguments import has_storage, memory_id, tensors_in, written_tensors
from opshim._torch.ops import Op
from opshim._torch.strides import place_of, span
from opshim.backends.faults import dtype_name
from opshim.impls.host import transfer
from opshim.impls.host.call import read_only, snapshot


def read(tensor: Tensor) -> Tensor:
    """A host copy that relies on no kernel of the device but its plain copy."""
    return snapshot(tensor).resolve_conj().resolve_neg()


def _place(tensor: Tensor) -> tuple[Any, ...]:
    # DirectML gives every view the offset 0, so the two halves of a tensor look like one place.
    if not tensor.numel() or not has_storage(tensor):
        return (id(tensor),)
    return memory_id(tensor), *place_of(tensor)


def identical(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(bits(a), bits(b))


def bits(tensor: Tensor) -> Tensor:
    """The elements as integers: a NaN then equals itself, and every dtype can be compared."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8 if tensor.element_size() % 4 else torch.int32)


def _changes(before: Tensor, after: Tensor) -> int:
    """How many bytes lie in the elements that differ."""
    differs = (bits(before) != bits(after)).view(before.numel(), -1).any(1)
    return int(differs.sum()) * before.element_size()


class SavedArguments:
    def __init__(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, tuple(args), dict(kwargs)
        self.tensors = {id(t): t for t in tensors_in((*args, *kwargs.values()))}
        self._places = {key: _place(tensor) for key, tensor in self.tensors.items()}
        by_place = {self._places[key]: tensor for key, tensor in self.tensors.items()}
        self.copies = {place: read(tensor) for place, tensor in by_place.items()}
        self.written = written_tensors(op, args, kwargs)
        if any(span(tensor) < tensor.numel() for tensor in self.written):
            raise Declined("several of the elements to write share their memory")
        self._aliases = {key: tensor.detach() for key, tensor in self.tensors.items()}
        # An opaque view may be a copy of its part of the base, which the backend must keep in step.
        bases = [t._base for t in self.written if t._base is not None and not has_storage(t)]
        self._bases = {id(base): read(base) for base in bases}

    def before(self, tensor: Tensor) -> Tensor:
        """The host copy of an argument."""
        return self.copies[self._places[id(tensor)]]

    def on_host(self, change: Callable[[Tensor], Tensor]) -> tuple[Sequence[Any], dict[str, Any]]:
        hosts = {place: change(tensor) for place, tensor in self.copies.items()}
        call = read_only(self.args, self.kwargs, lambda tensor: hosts[self._places[id(tensor)]])
        return call.args, call.kwargs

    def retyped_argument(self) -> str | None:
        for tensor in self.tensors.values():
            was = self.before(tensor).dtype
            if tensor.dtype != was:
                return f"it turns a {dtype_name(was)} argument into {dtype_name(tensor.dtype)}"
        return None

    def unshared_write(self) -> str | None:
        """Whether what the call wrote is hidden from other tensors on the same memory."""
        for tensor in self.written:
            before, alias = self.before(tensor), self._aliases[id(tensor)]
            if not tensor.numel() or (tensor.shape, tensor.dtype) != (before.shape, before.dtype):
                continue  # A tensor that is resized may move.
            if has_storage(tensor) and memory_id(tensor) == memory_id(alias):
                continue
            after, base = read(tensor), tensor._base
            if base is not None and id(base) in self._bases:
                # Counted, since an opaque view does not tell where in its base it lies.
                if _changes(self._bases[id(base)], read(base)) < _changes(before, after):
                    return "what it writes to a view does not reach the view's base"
            elif not identical(after, read(alias)):
                return "what it writes does not reach the other views of its argument"
        return None

    def stray_write(self) -> str | None:
        """Whether the call changed an input, or the memory between a written view's elements."""
        targets = [memory_id(tensor) for tensor in self.written]
        for key, tensor in self.tensors.items():
            if self._was_restrided(key):
                return "it changes the strides of the view that it should write to"
            before, sharers = self.before(tensor), targets.count(memory_id(tensor))
            if not sharers and not identical(before, read(tensor)) and not self._is_twin(tensor):
                return "it changes an input that it should only read"
            is_alone = sharers == 1 and any(tensor is target for target in self.written)
            has_gaps = is_alone and _skips_memory(tensor) and _skips_memory(before)
            if has_gaps and not identical(_between(before), _between(read(tensor))):
                return "it writes outside the strided view that it was given"
        return None

    def _is_twin(self, tensor: Tensor) -> bool:
        """Whether an input changed along with a target: an opaque `detach()` names no base."""
        before = self.before(tensor)
        return not has_storage(tensor) and any(
            identical(before, self.before(target)) and identical(read(tensor), read(target))
            for target in self.written
        )

    def _was_restrided(self, key: int) -> bool:
        tensor, given = self.tensors[key], self._aliases[key]
        if given.shape != tensor.shape or not _skips_memory(given):
            return False
        return span(given) != span(tensor)

    def restore(self) -> None:
        """Undo whatever the call did to its arguments."""
        for key, tensor in self.tensors.items():
            before = self.before(tensor)
            has_moved = has_storage(tensor) and memory_id(tensor) != memory_id(self._aliases[key])
            if tensor.dtype != before.dtype or has_moved:
                tensor.data = self._aliases[key]
            if self._was_restrided(key):
                tensor.as_strided_(before.shape, self._aliases[key].stride())
            if tensor.shape != before.shape:
                tensor.resize_(before.shape)
            is_written = any(tensor is target for target in self.written)
            if not is_written and identical(before, read(tensor)):
                continue
            if tensor.is_cpu:
                tensor.copy_(before)
            elif _skips_memory(tensor) and _skips_memory(before):
                transfer.write_back(transfer.whole_span(tensor), transfer.whole_span(before))
            else:
                transfer.write_back(tensor, before, by_span=True)


def _skips_memory(tensor: Tensor) -> bool:
    return span(tensor) > tensor.numel()


def _between(tensor: Tensor) -> Tensor:
    """A copy of a view's span in which the view's own elements are zero."""
    image = transfer.whole_span(tensor).clone()
    image.as_strided(tensor.shape, tensor.stride()).zero_()
    return image
