"""The one way to run a call on copies of its tensors, and to bring its effects back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opshim._torch.arguments import CPU, map_tensors
from opshim.impls.host import transfer

_Generator = type(torch.default_generator)

Change = Callable[[Tensor], Tensor]
#: By a tensor's id: the tensor and its copy.
Copies = dict[int, tuple[Tensor, Tensor]]


class HostCall:
    """A call's arguments, with each tensor replaced by `fetch(tensor)`.

    `fetch` returns the tensor itself if it needs no copy. It is asked once for each tensor, so one
    that is passed twice is still one tensor, and never for those that `copies` holds already.
    `option` replaces each device and generator.
    """

    __slots__ = ("_fetch", "_option", "_written", "args", "copies", "kwargs")

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        fetch: Change,
        option: Callable[[Any], Any] | None = None,
        copies: Copies | None = None,
    ) -> None:
        self._fetch, self._option, self.copies = fetch, option, copies or {}
        self._written: dict[int, Tensor] = {}
        self.args = tuple(map(self._replace, args))
        self.kwargs = {name: self._replace(v) for name, v in kwargs.items()} if kwargs else {}

    def _replace(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if pair := self.copies.get(key := id(value)):
                return pair[1]
            copy = self._fetch(value)
            if copy is not value:
                self.copies[key] = value, copy
            return copy
        if type(value) in (list, tuple):
            return type(value)(map(self._replace, value))
        if isinstance(value, (list, tuple)):
            return map_tensors(self._replace, value)
        if self._option is not None and isinstance(value, (torch.device, _Generator)):
            return self._option(value)
        return value

    def run(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)

    def write_back(self, written: Iterable[Tensor], store: Callable[[Tensor, Tensor], Any]) -> None:
        """Call `store(tensor, copy)` for those of the written arguments that were copied."""
        for key, tensor in {id(tensor): tensor for tensor in written}.items():
            _, copy = self.copies.get(key, (tensor, tensor))
            self._written[id(copy)] = tensor
            if copy is not tensor:
                store(tensor, copy)

    def results(self, result: Any, send: Change) -> Any:
        """`result` with each tensor sent back. A written copy gives way to its original."""
        written = self._written
        if not written:
            return send(result) if type(result) is Tensor else map_tensors(send, result)
        return map_tensors(lambda t: written[id(t)] if id(t) in written else send(t), result)


def snapshot(tensor: Tensor) -> Tensor:
    """A host copy, of a CPU tensor too, that relies on no kernel but the device's plain copy."""
    return tensor.clone() if tensor.is_cpu else transfer.to_host(tensor, by_span=True)


def read_only(args: Sequence[Any], kwargs: Mapping[str, Any], fetch: Change = snapshot) -> HostCall:
    """A call that changes none of the program's tensors, and draws from no generator it names."""
    return HostCall(args, kwargs, fetch, lambda v: CPU if isinstance(v, torch.device) else None)
