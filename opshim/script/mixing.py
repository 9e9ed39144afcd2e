"""Calls that mix CPU and device tensors, in a script that believes everything is on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from opshim._torch import scripts
from opshim._torch.arguments import tensors_in

_CPU = torch.device("cpu")

#: These take tensors of two devices by design.
_LEFT_ALONE = frozenset(
    {"to", "copy_", "module_load", "_has_compatible_shallow_copy_type", "_parse_to"}
    | {"expand_as", "view_as", "reshape_as", "is_same_size"}
)
_TO_NUMPY = frozenset({"numpy", "__array__"})
_DIFFERENTIATE = frozenset({"backward", "grad"})
#: These update running statistics without counting it as a write.
_HIDDEN_WRITERS = frozenset({"batch_norm", "instance_norm"})
#: Their second argument, if it holds integers, must be on the CPU.
_TAKE_LENGTHS = frozenset(
    {"_pack_padded_sequence", "_pad_packed_sequence", "tensor_split"}
    | {"lstm", "gru", "rnn_tanh", "rnn_relu"}
)
_WRITING_METHODS = frozenset(
    {"__set__", "__setitem__"}
    | {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")}
    | {f"__i{name}__" for name in ("and", "or", "xor", "lshift", "rshift")}
)


def _is_in_place(func: Callable[..., Any]) -> bool:
    name = getattr(func, "__name__", "")
    return name in _WRITING_METHODS or (name.endswith("_") and not name.endswith("__"))


class Mixer:
    """Brings the tensors of a call to one device, and counts the copies to the CPU."""

    def __init__(self, device: torch.device, move_in_place: Callable[[Tensor], None]) -> None:
        self._device, self._move_in_place = device, move_in_place
        self.copies = self.bytes_copied = 0

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in((*args, *kwargs.values()))
        on_host = sum([tensor.is_cpu for tensor in tensors])
        name = getattr(func, "__name__", "")
        if on_host == len(tensors) or name in _LEFT_ALONE:
            return func(*args, **kwargs)
        if name in _TO_NUMPY:
            return func(self._copy(args[0], _CPU), *args[1:], **kwargs)
        if name in _DIFFERENTIATE:
            return func(*args, **self._with_gradients_beside(args[0], kwargs))
        if name in _TAKE_LENGTHS and _holds_integers(args[1:2]):
            lengths = self._copy(args[1], _CPU)
            others = self._gather(self._device, (args[0], *args[2:]), {})
            return func(others[0], lengths, *others[1:], **kwargs)

        generator = kwargs.get("generator")
        if generator is not None and generator.device == _CPU:
            home = _CPU
        elif not on_host:
            return func(*args, **kwargs)
        elif kwargs.get("out") is not None:
            home = tensors_in([kwargs["out"]])[0].device
        elif _is_in_place(func) or name == "__getitem__":
            # What is written to cannot be swapped for a copy, and what is indexed may be all the
            # script's data.
            home = tensors[0].device
        else:
            home = self._device
        return self._call_on(home, func, args, kwargs, always_written=name in _HIDDEN_WRITERS)

    def _call_on(
        self,
        home: torch.device,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        always_written: bool,
    ) -> Any:
        copies: dict[int, tuple[Tensor, Tensor, int]] = {}
        args = self._gather(home, args, copies)
        kwargs = {name: self._gather(home, value, copies) for name, value in kwargs.items()}
        result = func(*args, **kwargs)
        for original, copy, version in copies.values():
            if scripts.version_of(copy) != version or (always_written and copy.dim() == 1):
                original.detach().copy_(self._copy(copy.detach(), original.device))
                result = original if result is copy else result
        return result

    def _gather(self, home: torch.device, value: Any, copies: dict[int, Any]) -> Any:
        if type(value) in (list, tuple):
            return type(value)([self._gather(home, item, copies) for item in value])
        if not isinstance(value, Tensor) or value.device == home or value.is_meta:
            return value
        if isinstance(value, nn.Parameter) and home != _CPU:
            self._move_in_place(value)
            return value
        if id(value) not in copies:
            copy = self._copy(value, home)
            copies[id(value)] = (value, copy, scripts.version_of(copy))
        return copies[id(value)][1]

    def _copy(self, tensor: Tensor, device: torch.device) -> Tensor:
        if device == _CPU and not tensor.is_cpu:
            self.copies += 1
            self.bytes_copied += tensor.numel() * tensor.element_size()
        return tensor.to(device)

    def _with_gradients_beside(self, outputs: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Each seed gradient on its output's device. The inputs must keep their identity."""
        kwargs = dict(kwargs)
        for name in ("gradient", "grad_tensors", "grad_outputs"):
            seeds = kwargs.get(name)
            if seeds is not None:
                moved = [
                    seed if seed is None else self._copy(seed, output.device)
                    for seed, output in zip(
                        [seeds] if isinstance(seeds, Tensor) else seeds,
                        tensors_in([outputs]),
                        strict=False,
                    )
                ]
                kwargs[name] = moved[0] if isinstance(seeds, Tensor) else moved
        return kwargs


def _holds_integers(values: tuple[Any, ...]) -> bool:
    return any(isinstance(value, Tensor) and value.dtype == torch.int64 for value in values)
