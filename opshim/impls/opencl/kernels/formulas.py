"""Turns one C expression into the kernels of all of an op's overloads, in-place and `out=` too."""

import re
import string
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from opshim._base.errors import Declined
from opshim._torch.ops import Op
from opshim._torch.schema import Argument, describe
from opshim.impls.opencl.codegen.elementwise import Real, elementwise, promote, result_for
from opshim.impls.opencl.kernels._checks import expect
from opshim.impls.opencl.runtime.layout import broadcast_shape
from opshim.impls.opencl.runtime.registry import family, kernel

#: C text, or a function that chooses it from the op's arguments.
Expression = str | Callable[..., str]
_LETTER = re.compile(r"\b[a-h]\b")
_HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Formula:
    """An op's arguments are `a`, `b`, `c`... in the order of its schema."""

    floats: Expression | None
    integers: Expression | None = None
    booleans: Expression | None = None
    #: The arguments that decide the dtype; by default the tensors, and a number in place of one.
    promoted: str | None = None
    #: "common" is the promoted dtype, and "float" that after integers have become floats.
    result: Literal["common", "float", "bool"] = "common"
    #: The RuntimeError for a `CHECK` that fails.
    error: str | None = None
    #: The function that chooses the text looks at the value of no float.
    blind: bool = False

    def apply(self, values: dict[str, Any], promoted: str, out: Tensor | None) -> Tensor:
        common = promote(values[n] for n in promoted if values.get(n) is not None)
        if self.result == "float" and not common.is_floating_point:
            common = torch.get_default_dtype()
        text = self.floats if common.is_floating_point else self.integers
        if common is torch.bool:
            text = self.booleans
        if text is None:
            raise Declined(f"the op is not defined for {common}")
        if not isinstance(text, str):
            text = text(*values.values())
        used = set(_LETTER.findall(text))
        inputs = {n: v for n, v in values.items() if n in used or isinstance(v, Tensor)}
        if not common.is_floating_point and any(
            isinstance(v, (float, Real)) for v in inputs.values()
        ):
            raise Declined(f"a float argument cannot be used with {common} tensors")
        if self.result == "bool" and common in _HALVES:
            # Arithmetic may keep float32's digits, but `x == 0.1` must round 0.1 as x was.
            inputs = {n: _rounded(v, common) for n, v in inputs.items()}
        dtype = torch.bool if self.result == "bool" else common
        if out is not None and not torch.can_cast(dtype, out.dtype):
            raise RuntimeError(
                f"result type {dtype} can't be cast to the desired output type {out.dtype}"
            )
        error = self.error if "CHECK" in text else None
        return elementwise(text, inputs, dtype=dtype, compute=common, out=out, error=error)


#: By op name, for the foreach ops that apply the same formula to each tensor of a list.
FORMULAS: dict[str, Formula] = {}


def _rounded(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype)
    return torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()


def define(
    names: str, *expressions: Expression | None, only: str | None = None, **options: Any
) -> None:
    """Registers a formula for the named ops; `only` is a pattern for the overloads to serve."""
    formula = Formula(*expressions, **options)  # type: ignore[arg-type]
    for name in names.split():
        FORMULAS.setdefault(name, formula)
        for op in family(name):
            if only is None or re.fullmatch(only, op.name().partition(".")[2]):
                loose = formula.result != "bool" and (
                    formula.blind or isinstance(formula.floats, str)
                )
                # A schedule gives a new float at each step.
                kernel(op, vary=Real.of if loose else None)(partial(_evaluate, op, formula))


def unless(invalid: object, expression: str, wanted: str = "arguments in the op's range") -> str:
    """For a function that chooses an expression: this one, if the call is not to be declined."""
    expect(not invalid, wanted)
    return expression


def _evaluate(op: Op, formula: Formula, /, *args: Any, **kwargs: Any) -> Tensor:
    schema = describe(op)
    bound = schema.bind(args, kwargs)
    arguments = dict(
        zip(string.ascii_lowercase, (a for a in schema.arguments if not a.is_out), strict=False)
    )
    values = {letter: bound[a.name] for letter, a in arguments.items()}
    promoted = formula.promoted or "".join(
        letter
        for letter, a in arguments.items()
        if "Tensor" in a.type or a.name in ("self", "other", "exponent")
    )
    _check_range(values, arguments, promoted)
    out = bound[schema.written[0]] if schema.written else None
    if schema.outs:
        fit(bound[schema.outs[0]], [v for v in values.values() if isinstance(v, Tensor)])
    return formula.apply(values, promoted, out)


def _check_range(values: dict[str, Any], arguments: dict[str, Argument], promoted: str) -> None:
    """An operand wraps around in an integer dtype, but a bound or an exponent must not."""
    for letter, value in values.items():
        if type(value) is int and arguments[letter].name in ("min", "max", "exponent", "value"):
            common = promote(values[n] for n in promoted if values.get(n) is not None)
            if common.is_floating_point or common is torch.bool:
                return
            if not torch.iinfo(common).min <= value <= torch.iinfo(common).max:
                raise Declined(f"{value} is outside the range of {common}")


def fit(out: Tensor, operands: list[Tensor]) -> None:
    """Resizes an `out=` argument to the operands' broadcast shape."""
    shape = broadcast_shape(operands)
    if list(out.shape) == shape or any(out is t for t in operands):
        return
    if out.numel():
        warnings.warn(
            f"An output with one or more elements was resized since it had shape "
            f"{list(out.shape)}, which does not match the required output shape {shape}.",
            stacklevel=2,
        )
    strides = result_for(operands, out.dtype).stride()
    out.resize_(shape).as_strided_(shape, strides)
