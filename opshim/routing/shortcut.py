"""The round trip of an op that has no other route, for the plain calls that nearly all are.

For a small tensor, deciding and keeping every subtlety costs more than the copies themselves.
"""

from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from opshim._torch.arguments import memory_id
from opshim._torch.dispatcher import cpu_kernel, has_kernel
from opshim._torch.modes import without_autograd_or_autocast, without_torch_function
from opshim._torch.ops import Op
from opshim._torch.schema import describe
from opshim.impls import custom
from opshim.impls.host import transfer
from opshim.routing.call_sites import with_phase
from opshim.routing.recording import Tally
from opshim.routing.state import state

_CPU = torch.device("cpu")


def suits(op: Op) -> bool:
    """Whether the op takes single tensors, and gives tensors: new ones, or its one `out=`."""
    schema = describe(op)
    kinds = [argument.type for argument in schema.arguments if not argument.is_out]
    return (
        has_kernel(op.name(), "CPU")
        and all(kind == "Tensor" or not _is_special(kind) for kind in kinds)
        and not any(
            a.keyword_only and a.type == "Tensor" and not a.is_out for a in schema.arguments
        )
        and schema.written == schema.outs
        and schema.outs in ((), ("out",), ("grad_input",))
        and {str(result.type) for result in op._schema.returns} == {"Tensor"}
    )


def _is_special(kind: str) -> bool:
    return any(word in kind for word in ("Tensor", "Device", "Generator", "Storage"))


class Shortcut:
    def __init__(self, op: Op, tally: Tally) -> None:
        schema = describe(op)
        self._op, self._tally, self._kernel = op, tally, cpu_kernel(op)
        self._serving = ((op, "cpu"),)
        self._out = schema.outs[0] if schema.outs else None
        self._positions = [
            i for i, a in enumerate(schema.arguments) if a.type == "Tensor" and not a.is_out
        ]

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The op's result, or None, with nothing done, if the call needs the router."""
        if state.serving or not self._positions or custom.find(self._op):
            return None
        started = perf_counter()
        with without_autograd_or_autocast(), without_torch_function():
            out = kwargs[self._out] if self._out else None
            if out is not None and not _is_plain(out):
                return None
            for position in self._positions:
                tensor = args[position]
                if not _is_plain(tensor):
                    return None
                if out is not None and memory_id(tensor) == memory_id(out):
                    return None
            state.serving = self._serving
            try:
                result, copied = self._trip(args, kwargs, out)
            finally:
                state.serving = ()
        tally, call = self._tally, state.call
        tally.calls += 1
        tally.bytes_copied += copied
        tally.seconds += perf_counter() - started
        tally.phases = with_phase(tally.phases)
        if call is not None:
            call.gaps = call.gaps or self._serving
            tally.via[call.op] = None
        return result

    def _trip(self, args: Any, kwargs: dict[str, Any], out: Tensor | None) -> tuple[Any, int]:
        hosts, copied = list(args), 0
        for position in self._positions:
            tensor = args[position]
            hosts[position] = torch.empty_like(tensor, device=_CPU).copy_(tensor)
            copied += tensor.nbytes
        if out is not None:
            blank = torch.empty_like(out, device=_CPU)
            host = self._kernel(*hosts, **{**kwargs, self._out or "": blank})
            if host.shape != out.shape:
                out.resize_(host.shape)
            return out.copy_(host.resolve_conj().contiguous()), copied + host.nbytes
        device, result = tensor.device, self._kernel(*hosts, **kwargs)
        if isinstance(result, Tensor):
            return _upload(result, device), copied + result.nbytes
        uploaded = tuple(None if host is None else _upload(host, device) for host in result)
        return uploaded, copied + sum(host.nbytes for host in result if host is not None)


def _is_plain(tensor: Any) -> bool:
    if not isinstance(tensor, Tensor) or tensor.is_cpu or not tensor.is_contiguous():
        return False
    return bool(tensor.numel()) and not (tensor.is_conj() or tensor.is_neg())


def _upload(host: Tensor, device: torch.device) -> Tensor:
    if host.is_contiguous() and host.numel() and not (host.is_conj() or host.is_neg()):
        return torch.empty_like(host, device=device).copy_(host)
    before = transfer.meter.bytes
    result = transfer.to_device(host, device)
    transfer.meter.bytes = before  # The caller counts these bytes.
    return result
