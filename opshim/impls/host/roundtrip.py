"""The `cpu` route: copy the arguments to the host, run the op there, and copy the effects back."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import Declined
from opshim._torch.arguments import (
    accelerator_in,
    map_tensors,
    memory_id,
    tensors_in,
    with_tensors_for_numbers,
)
from opshim._torch.ops import Op
from opshim._torch.schema import describe
from opshim.impls.host import cpu_kernels, transfer
from opshim.impls.host.generators import HostGenerator

_CPU = torch.device("cpu")
# These are what a strided transfer itself calls, so their own transfers must not use them.
_COPIES = frozenset({"aten::copy_", "aten::_copy_from", "aten::clone", "aten::_to_copy"})


def run(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if op.name() == "aten::_copy_from":
        # The kernel behind `copy_`. The CPU has none.
        op, args, kwargs = torch.ops.aten.copy_.default, (args[1], args[0]), {}
    schema = describe(op)
    if schema.is_view or schema.is_inplace_view:
        raise Declined("a view must share memory with its base, which a copy cannot")
    args = with_tensors_for_numbers(op, tuple(args))
    device = accelerator_in(args, kwargs) or _CPU
    trip = _Trip(op, args, kwargs)
    host_args = [trip.host_value(value) for value in args]
    host_kwargs = {name: trip.host_value(value) for name, value in kwargs.items()}
    result = cpu_kernels.find(op)(*host_args, **host_kwargs)
    trip.write_back()
    if kwargs.get("device") == _CPU:
        return result
    if not any(schema.returns):
        return map_tensors(lambda host: transfer.to_device(host, device), result)
    results = [
        schema.get(name, args, kwargs)
        if name
        else map_tensors(lambda host: transfer.to_device(host, device), value)
        for name, value in zip(
            schema.returns, result if len(schema.returns) > 1 else [result], strict=True
        )
    ]
    return results[0] if len(results) == 1 else tuple(results)


class _Trip:
    """The host's stand-ins for one call's device tensors."""

    def __init__(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.hosts: dict[int, Tensor] = {}
        self.by_span = op.name() in _COPIES
        self.written: list[Tensor] = []
        schema = describe(op)
        if not schema.written:
            return
        # Batch norm leaves its running statistics alone when it is not training.
        resting = "training" in schema.names and not schema.get("training", args, kwargs)
        names = [n for n in schema.written if not (resting and n.startswith("running_"))]
        self.written = _on_device([schema.get(name, args, kwargs) for name in names])
        values = {**dict(zip(schema.names, args, strict=False)), **kwargs}
        read = _on_device([value for name, value in values.items() if name not in schema.unread])
        needed = set(map(id, read))
        self._share_memory(read)
        for tensor in self.written:
            if id(tensor) not in needed and id(tensor) not in self.hosts:
                self.hosts[id(tensor)] = _blank(tensor, schema.is_random)

    def _share_memory(self, read: list[Tensor]) -> None:
        """Make the stand-ins overlap as the tensors do, wherever a write could show it."""
        groups: dict[int, dict[int, Tensor]] = defaultdict(dict)
        for tensor in (*self.written, *read):
            groups[memory_id(tensor)][id(tensor)] = tensor
        written = set(map(id, self.written))
        for group in groups.values():
            if len(group) > 1 and not written.isdisjoint(group):
                for run in transfer.overlapping(list(group.values())):
                    self._copy_together(run)

    def _copy_together(self, tensors: list[Tensor]) -> None:
        views = {transfer.place_of(tensor): tensor for tensor in tensors}
        if len(views) == 1 or transfer.only_interleave(list(views.values())):
            for place in views:
                alike = [tensor for tensor in tensors if transfer.place_of(tensor) == place]
                if len(alike) > 1:
                    host = transfer.to_host(alike[0], by_span=self.by_span)
                    self.hosts.update((id(tensor), host) for tensor in alike)
            return
        # The widest dtype's elements line up with those of every other view of this memory.
        widest = max(tensors, key=Tensor.element_size)
        width = widest.element_size()
        start = min(transfer.byte_range(tensor)[0] for tensor in tensors) // width
        end = -(-max(transfer.byte_range(tensor)[1] for tensor in tensors) // width)
        flat = transfer.flip_lazy_bits(widest, widest).as_strided((end - start,), (1,), start)
        image = transfer.download(flat)
        for tensor in tensors:
            offset = (transfer.byte_range(tensor)[0] - start * width) // tensor.element_size()
            host = image.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)
            self.hosts[id(tensor)] = transfer.flip_lazy_bits(host, tensor)

    def host_value(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.is_cpu:
                return value
            host = self.hosts.get(id(value))
            if host is None:
                host = self.hosts[id(value)] = transfer.to_host(value, by_span=self.by_span)
            return host
        if isinstance(value, (list, tuple)):
            return [self.host_value(item) for item in value]
        if isinstance(value, torch.device):
            return _CPU
        if isinstance(value, torch.Generator) and value.device.type != "cpu":
            return _host_generator(value)
        return value

    def write_back(self) -> None:
        for tensor in {id(tensor): tensor for tensor in self.written}.values():
            host = self.hosts[id(tensor)]
            if host.shape != tensor.shape:
                tensor.resize_(host.shape)
                if not host.is_contiguous() and transfer.is_dense(host):
                    tensor.as_strided_(host.shape, host.stride())
            transfer.write_back(tensor, host, by_span=self.by_span)


def _on_device(values: list[Any]) -> list[Tensor]:
    return [tensor for tensor in tensors_in(values) if not tensor.is_cpu]


def _blank(tensor: Tensor, is_drawn: bool) -> Tensor:
    """A stand-in for a tensor that is only written. Overlap is kept, for the CPU to refuse."""
    if transfer.span(tensor) > tensor.numel():
        # Gaps change what is drawn, but a few `out=` kernels write as if there were none.
        if is_drawn or 0 in tensor.stride():
            return transfer.blank_like(tensor)
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=_CPU)
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_CPU)


def _host_generator(generator: torch.Generator) -> torch.Generator:
    """A CPU generator that follows from a device generator, which moves on as if it had drawn."""
    if isinstance(generator, HostGenerator):
        return generator
    host = torch.Generator().manual_seed(generator.initial_seed())
    generator.manual_seed(int(torch.randint(2**62, (), generator=host, device=_CPU)))
    return host
