"""A call to one of torch's Python functions or ops: its name, and the device that it asks for."""

from typing import Any

import torch
from torch import Tensor

from opshim._torch.arguments import tensors_in
from opshim._torch.ops import Op
from opshim.impls.host.differentiable import Move

_OPS_OF_OPERATORS = {
    "getitem": "index",
    "setitem": "index_put_",
    "truediv": "div",
    "rtruediv": "div",
    "rdiv": "div",
    "rmul": "mul",
    "radd": "add",
    "rpow": "pow",
    **dict.fromkeys(("to", "type", "type_as", "float", "double", "half", "long"), "_to_copy"),
}
#: Their tensors keep their identity: they are looked at or differentiated, not computed with.
_READ_NO_DATA = frozenset(
    {"__get__", "grad", "backward", "requires_grad_", "register_hook", "retain_grad"}
    | {"view_as", "expand_as", "is_same_size", "_has_compatible_shallow_copy_type"}
    | {"size", "dim", "numel", "stride", "is_floating_point", "is_complex", "__len__", "__hash__"}
)
_MOVES = frozenset({"to", "type_as", "cpu", "cuda", "_to_copy"})


class FunctionCall:
    def __init__(self, func: Any, args: Any, kwargs: Any) -> None:
        self.func, self.args, self.kwargs = func, tuple(args), dict(kwargs)
        self._short: str = getattr(func, "__name__", "call").partition(".")[0]
        self.tensors = tensors_in((*self.args, *self.kwargs.values()))
        self.reads_no_data = self._short in _READ_NO_DATA
        self.sets_attribute = self._short == "__set__"
        self.moves = self._short in _MOVES

    @property
    def name(self) -> str:
        """The op that a report lists this call under."""
        if isinstance(self.func, Op):
            return self.func.name()
        short = self._short
        if short.startswith("__") or short in _OPS_OF_OPERATORS:
            short = _OPS_OF_OPERATORS.get(short.strip("_"), short.strip("_"))
        return f"aten::{short if short.isidentifier() else 'call'}"

    def destination(self) -> torch.device | None:
        """The device that the caller wants the result on, if the call names one."""
        if self._short in ("cpu", "cuda"):
            return torch.device(self._short)
        named = self.kwargs.get("device")
        if named is None and self.moves and len(self.args) > 1:
            named = self.args[1]
            if isinstance(named, Tensor):
                return getattr(type(named), "home", named.device)
        return torch.device(named) if isinstance(named, (str, torch.device)) else None

    def redirect(self, device_type: str) -> None:
        """Name the CPU where the call names a device of this type."""
        destination = self.destination()
        if destination is None or destination.type != device_type:
            return
        if self.kwargs.get("device") is not None:
            self.kwargs["device"] = torch.device("cpu")
        elif not isinstance(self.args[1], Tensor):
            self.args = (self.args[0], torch.device("cpu"), *self.args[2:])

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)


def with_seeds_beside(outputs: list[Tensor], kwargs: dict[str, Any], move: Move) -> dict[str, Any]:
    """The keywords of `backward` or `grad`, with each seed gradient on its output's device."""
    kwargs = dict(kwargs)
    for name in ("gradient", "grad_tensors", "grad_outputs"):
        seeds = kwargs.get(name)
        if isinstance(seeds, Tensor):
            kwargs[name] = move(seeds, outputs[0].device)
        elif seeds is not None:
            pairs = zip(seeds, outputs, strict=False)
            kwargs[name] = [s if s is None else move(s, t.device) for s, t in pairs]
    return kwargs
