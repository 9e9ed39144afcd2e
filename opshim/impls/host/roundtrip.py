"""The `cpu` route: copy the arguments to the host, run the op there, and copy the effects back."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import Declined
from opshim._torch.arguments import (
    CPU,
    accelerator_in,
    memory_id,
    tensors_in,
    with_tensors_for_numbers,
    written_tensors,
)
from opshim._torch.ops import Op, direct
from opshim._torch.schema import Schema, describe
from opshim._torch.strides import byte_range, is_dense, overlapping, place_of, span
from opshim.impls.host import cpu_kernels, transfer
from opshim.impls.host.call import Change, Copies, HostCall
from opshim.impls.host.generators import HostGenerator

_COPY_FROM = torch.ops.aten._copy_from.default
# These are what a strided transfer itself calls, so their own transfers must not use them.
_COPIES = frozenset({"aten::copy_", "aten::_copy_from", "aten::clone", "aten::_to_copy"})


def run(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if op is _COPY_FROM:
        # The kernel behind `copy_`. The CPU has none.
        op, args, kwargs = torch.ops.aten.copy_.default, (args[1], args[0]), {}
    schema, kernel, fetch, store = _plans.get(id(op)) or _plan(op)
    args = with_tensors_for_numbers(op, tuple(args))
    if schema.written:
        written = written_tensors(op, args, kwargs)
        copies = _copies_to_write(schema, schema.given(args, kwargs), written, fetch)
        call = HostCall(args, kwargs, fetch, _host_option, copies)
        result = call.run(kernel)
        call.write_back(written, store)
    else:
        call = HostCall(args, kwargs, fetch, _host_option)
        result = call.run(kernel)
    if kwargs and kwargs.get("device") == CPU:
        return result
    device = accelerator_in(args, kwargs) or CPU
    return call.results(result, partial(transfer.to_device, device=device))


#: An op's schema, its CPU kernel, and how its tensors are fetched and stored.
_Plan = tuple[Schema, Callable[..., Any], Change, Callable[[Tensor, Tensor], None]]
#: By id, since an op's own hash runs in Python. Torch keeps its ops for good.
_plans: dict[int, _Plan] = {}


def _plan(op: Op) -> _Plan:
    schema, by_span = describe(op), op.name() in _COPIES
    if schema.is_view or schema.is_inplace_view:
        raise Declined("a view must share memory with its base, which a copy cannot")

    def fetch(tensor: Tensor) -> Tensor:
        return tensor if tensor.is_cpu else transfer.to_host(tensor, by_span=by_span)

    kernel = cpu_kernels.find(op)
    plan = schema, direct(op) if kernel is op else kernel, fetch, partial(_store, by_span)
    return _plans.setdefault(id(op), plan)


def _copies_to_write(
    schema: Schema, given: dict[str, Any], written: list[Tensor], fetch: Change
) -> Copies:
    """The copies that a write makes special: those that overlap, and those that are never read."""
    targets = {id(tensor): tensor for tensor in written if not tensor.is_cpu}
    inputs = tensors_in([value for name, value in given.items() if name not in schema.unread])
    read = {id(tensor): tensor for tensor in inputs if not tensor.is_cpu}
    groups: dict[int, list[Tensor]] = defaultdict(list)
    for tensor in (targets | read).values():
        groups[memory_id(tensor)].append(tensor)
    copies: Copies = {}
    for group in groups.values():
        if len(group) > 1 and any(id(tensor) in targets for tensor in group):
            for tensors in overlapping(group):
                copies.update((id(t), (t, host)) for t, host in _copy_together(tensors, fetch))
    for key, tensor in targets.items():
        if key not in read and key not in copies:
            copies[key] = tensor, _blank(tensor, schema.is_random)
    return copies


def _copy_together(tensors: list[Tensor], fetch: Change) -> Iterator[tuple[Tensor, Tensor]]:
    """Tensors with host copies that overlap as they do."""
    views = {place_of(tensor): tensor for tensor in tensors}
    if len(views) == 1 or transfer.only_interleave(list(views.values())):
        for place in views:
            alike = [tensor for tensor in tensors if place_of(tensor) == place]
            if len(alike) > 1:
                yield from zip(alike, repeat(fetch(alike[0])))
        return
    # The widest dtype's elements line up with those of every other view of this memory.
    widest = max(tensors, key=Tensor.element_size)
    width = widest.element_size()
    start = min(byte_range(tensor)[0] for tensor in tensors) // width
    end = -(-max(byte_range(tensor)[1] for tensor in tensors) // width)
    flat = transfer.flip_lazy_bits(widest, widest).as_strided((end - start,), (1,), start)
    image = transfer.download(flat)
    for tensor in tensors:
        offset = (byte_range(tensor)[0] - start * width) // tensor.element_size()
        host = image.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)
        yield tensor, transfer.flip_lazy_bits(host, tensor)


def _store(by_span: bool, tensor: Tensor, host: Tensor) -> None:
    if host.shape != tensor.shape:
        tensor.resize_(host.shape)
        if not host.is_contiguous() and is_dense(host):
            tensor.as_strided_(host.shape, host.stride())
    transfer.write_back(tensor, host, by_span=by_span)


def _blank(tensor: Tensor, is_drawn: bool) -> Tensor:
    """A host tensor for a tensor that is only written. Overlap is kept, for the CPU to refuse."""
    if span(tensor) > tensor.numel():
        # Gaps change what is drawn, but a few `out=` kernels write as if there were none.
        if is_drawn or 0 in tensor.stride():
            return transfer.blank_like(tensor)
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU)


def _host_option(option: torch.device | torch.Generator) -> torch.device | torch.Generator:
    if isinstance(option, torch.device):
        return CPU
    if isinstance(option, HostGenerator) or option.device.type == "cpu":
        return option
    # A CPU generator that follows from the device's, which moves on as if it had drawn.
    host = torch.Generator().manual_seed(option.initial_seed())
    option.manual_seed(int(torch.randint(2**62, (), generator=host, device=CPU)))
    return host
