"""A few lines of Python that show a gap, made from a call's shapes and none of its data."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opshim._torch.arguments import tensors_in
from opshim._torch.ops import Op
from opshim._torch.schema import Argument, describe
from opshim._torch.strides import span
from opshim.backends.live import Backend
from opshim.backends.profile import load_profile, shipped_profiles

# Their lists hold any number of like items.
_OF_ANY_LENGTH = re.compile(r"foreach|_fused_(adam|sgd|adagrad)|::_?(cat|stack)\b")

# Made-up values must still be valid input. These patterns are matched against "op:argument".
_UNIT_INTERVAL = re.compile(
    r"binary_cross_entropy(_backward)?:|multinomial:|bernoulli|poisson:|gamma|dirichlet|logit"
    r"|normal:std|:(running_var|save_invstd|rstd|total_weight|\w*exp_avg_sqs|state_s\w+)$"
)
_POSITIVE_DEFINITE = re.compile(r"cholesky\w*:(self|A)$")
_HALVES = re.compile(r"round_?:self")
_INDICES = re.compile(r":(\w*ind(ex|ices)\w*|target|offsets?|offset2bag|sorter)$")


def reproduce(
    op: Op,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    backend: Backend,
    status: str,
    backward: bool = False,
) -> str:
    """A script that makes this call again. With `backward`, it compares gradients too."""
    call = _Call(op, describe(op).bind(args, kwargs), status, backward)
    expression = call.expression(len(args), kwargs)
    lines = _header(op, backend, status)
    if status != "wrong" or describe(op).is_random:
        if status == "missing" and not backend.emulated:
            lines.append('warnings.simplefilter("error")  # A fallback to the CPU only warns.')
        body = [*call.setup, f"{expression}.sum().backward()" if backward else expression]
    else:
        body = _comparison(call, expression, backward)
    if torch.is_inference_mode_enabled():
        body = ["with torch.inference_mode():", *_indented(body)]
    return "\n".join([*lines, *body]) + "\n"


def _header(op: Op, backend: Backend, status: str) -> list[str]:
    spec = backend.spec
    module = "" if spec.module == "torch" else spec.module
    device = spec.device_code or f'"{_word(spec.device_type if module else backend.device_type)}"'
    remark = ""
    if backend.emulated:
        if module:
            remark = f"  # Or the real one: import {module}; device = {device}"
        module, device = "opshim", _emulation(op, backend, status)
    elif not module and backend.key == "PrivateUse1":
        remark = "  # Import the backend's package first."
    modules = ["warnings"] if status == "missing" and not backend.emulated else []
    modules += ["torch", *([module] if module else [])]
    lines = [f"import {', '.join(modules)}"]
    if op.namespace in ("torchvision", "torchaudio"):
        lines[0] += f", {op.namespace}"
    elif op.namespace not in ("aten", "prims", "quantized"):
        lines.append(f"# Import the code that defines torch.ops.{op.namespace} here.")
    return [*lines, f"device = {device}{remark}"]


def _emulation(op: Op, backend: Backend, status: str) -> str:
    name = backend.profile.name if backend.profile else ""
    if name not in shipped_profiles():
        # The path of the user's own profile may hold their name.
        return 'opshim.emulate("bare")' if status == "missing" else 'opshim.emulate("profile.json")'
    if status == "missing" and op.name() in load_profile(name).kernels:
        return f'opshim.emulate("{name}", without=["{op.name()}"])'
    return f'opshim.emulate("{name}")'


def _comparison(call: _Call, expression: str, backward: bool) -> list[str]:
    inputs = ", ".join([*call.names.values(), *call.memories])
    if backward:
        steps = [
            f"result = {expression}",
            "result.backward(torch.randn(result.shape).to(result))",
            f"return result, [x.grad for x in [{inputs}]]",
        ]
    else:
        steps = [f"return {expression}, [{inputs}]"]
    tensors = tensors_in(call.arguments.values())
    # The default tolerance for float64 lets float32 arithmetic pass.
    tight = ", rtol=1e-10, atol=1e-12" if any(t.dtype == torch.float64 for t in tensors) else ""
    return [
        "def run(device):",
        *_indented(["torch.manual_seed(0)", *call.setup, *steps]),
        "torch.testing.assert_close(",
        f'    run(device), run("cpu"), check_device=False, equal_nan=True{tight}',
        ")",
    ]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _word(text: str) -> str:
    return text if re.fullmatch(r"[A-Za-z_]{0,24}", text) else ""


class _Call:
    """The source of one call: `setup` makes its tensors, which `names` holds by identity."""

    def __init__(self, op: Op, arguments: dict[str, Any], status: str, backward: bool) -> None:
        self.op, self.arguments, self.status, self.backward = op, arguments, status, backward
        self.setup: list[str] = []
        self.names: dict[int, str] = {}
        self.memories: list[str] = []

    def expression(self, positional: int, kwargs: Mapping[str, Any]) -> str:
        parts = []
        for position, argument in enumerate(describe(self.op).arguments):
            if position < positional or argument.name in kwargs:
                source = self._source(argument, self.arguments[argument.name], argument.name)
                parts.append(source if position < positional else f"{argument.name}={source}")
        name, _, overload = self.op.name().replace("::", ".", 1).rpartition(".")
        path = f"torch.ops.{name}.{overload}" + ("" if "." in self.op.name() else ".default")
        if keyword.iskeyword(overload):
            path = f'getattr(torch.ops.{name}, "{overload}")'
        return f"{path}({', '.join(parts)})"

    def _source(self, argument: Argument, value: Any, name: str) -> str:
        if isinstance(value, Tensor):
            return self._variable(argument, value, name)
        if isinstance(value, list | tuple):
            items = value[: self._kept(argument, len(value))]
            sources = (self._source(argument, item, f"{name}{i}") for i, item in enumerate(items))
            return f"[{', '.join(sources)}]"
        if isinstance(value, torch.device):
            return '"cpu"' if value.type == "cpu" else "device"
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format | bool):
            return str(value)
        if isinstance(value, int | float | complex):
            is_data = "number" in argument.type or "Tensor" in argument.type
            return _number(_placeholder(value) if is_data else value)
        return repr(_word(value)) if isinstance(value, str) else "None"

    def _kept(self, argument: Argument, length: int) -> int:
        """Two of an optimizer's hundreds of tensors show its gap as well as all of them."""
        holds_data = "Tensor" in argument.type or "number" in argument.type
        return 2 if holds_data and _OF_ANY_LENGTH.search(self.op.name()) else length

    def _variable(self, argument: Argument, tensor: Tensor, name: str) -> str:
        if id(tensor) not in self.names:
            taken = keyword.iskeyword(name) or name in ("device", "torch", "result")
            self.names[id(tensor)] = name = f"{name}_" if taken else name
            self.setup.append(f"{name} = {self._tensor(argument, tensor, name)}")
        return self.names[id(tensor)]

    def _tensor(self, argument: Argument, tensor: Tensor, name: str) -> str:
        shape, move = list(tensor.shape), "" if tensor.is_cpu else ".to(device)"
        if tensor.layout is not torch.strided:
            return (
                f"{self._values(argument, tensor, shape)}.to_sparse(layout={tensor.layout}){move}"
            )
        plain = tensor.is_contiguous() and not tensor.storage_offset()
        if plain or self.status == "missing" or not tensor.numel():
            source = self._values(argument, tensor, shape) + move
        else:
            strides, offset = list(tensor.stride()), min(int(tensor.storage_offset()), 16)
            source = self._values(argument, tensor, [offset + span(tensor)]) + move
            if argument.written and not self.backward:
                # A wrong write may land between the view's elements.
                self.setup.append(f"{name}_memory = {source}")
                self.memories.append(source := f"{name}_memory")
            source += f".as_strided({shape}, {strides}, {offset})"
        if self.backward and tensor.is_floating_point():
            source += ".requires_grad_()"
        return source

    def _values(self, argument: Argument, tensor: Tensor, shape: list[int]) -> str:
        place = f"{self.op.name().partition('.')[0]}:{argument.name}"
        dtype = "" if tensor.dtype == torch.float32 else f", dtype={tensor.dtype}"
        if argument.is_out or argument.name == "is_target" or not tensor.numel():
            return f"torch.zeros({shape}{dtype})"
        if tensor.dtype == torch.bool:
            return f"(torch.rand({shape}) < 0.5)"
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return self._integers(place, shape, tensor.dtype)
        if _POSITIVE_DEFINITE.search(place) and len(shape) > 1:
            return f"(torch.eye({shape[-1]}{dtype}) + torch.ones({shape}{dtype}))"
        if _HALVES.search(place):
            return f"(torch.arange({math.prod(shape)}{dtype}).view({shape}) % 8 + 0.5)"
        if tensor.element_size() == 1:
            return f"torch.randn({shape}).to({tensor.dtype})"
        return f"torch.{'rand' if _UNIT_INTERVAL.search(place) else 'randn'}({shape}{dtype})"

    def _integers(self, place: str, shape: list[int], dtype: torch.dtype) -> str:
        if place.endswith("pivots"):
            return f"torch.ones({shape}, dtype={dtype})"
        if place.endswith(":lengths") and "data" in self.arguments:
            total = self.arguments["data"].shape[len(shape) - 1]
            return f"((torch.arange({shape[-1]}) == 0).expand({shape}) * {total}).to({dtype})"
        if not _INDICES.search(place):
            return f"torch.randint(1, 9, {shape}, dtype={dtype})"
        if self.status == "wrong" and "ignore_index" in self.arguments:
            odd = f"torch.arange({math.prod(shape)}).view({shape}) % 2"
            return f"({odd} * {self.arguments['ignore_index']})"
        return f"torch.zeros({shape}, dtype={dtype})"


def _placeholder(number: int | float | complex) -> int | float | complex:
    """A Scalar may be one of the user's values. Only those that select a code path are kept."""
    if isinstance(number, complex):
        return 1j
    if number in (-2, -1, -0.5, 0, 0.5, 1, 2) or not math.isfinite(number):
        return number
    return type(number)(math.copysign(3 if isinstance(number, int) else 0.75, number))


def _number(number: int | float | complex) -> str:
    is_plain = not isinstance(number, float) or math.isfinite(number)
    return repr(number) if is_plain else f'float("{number}")'
