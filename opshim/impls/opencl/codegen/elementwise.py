"""The pointwise generator: any C expression, with broadcasting, any strides and type promotion."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import Declined
from opshim.impls.opencl.runtime import layout
from opshim.impls.opencl.runtime.context import current
from opshim.impls.opencl.runtime.dtypes import bits_dtype, scalar
from opshim.impls.opencl.runtime.memory import aligned, empty
from opshim.impls.opencl.runtime.programs import index_errors, read_sources, source_program
from opshim.impls.opencl.runtime.recording import Varying

# Below this many elements the launch costs more than the work, and one kernel less is compiled.
_VECTOR_FROM = 1 << 14
_REAL = struct.Struct("df")
_DECIMAL = re.compile(r"(?<![\w.])(\d+\.\d+(?:e-?\d+)?)(?![\w.])")


class Real(Varying):
    """A float that a replayed call may change: its bytes as a double, then as a float."""

    __slots__ = ()

    @staticmethod
    def of(value: float) -> Real | float:
        try:
            return Real(_REAL.pack(value, value))
        except OverflowError:
            return value

    def argument(self, dtype: torch.dtype) -> Varying:
        return self.part(0, 8) if dtype is torch.float64 else self.part(8, 4)


def promote(values: Iterable[Any]) -> torch.dtype:
    """Torch's common dtype: 0-d tensors, then numbers, count only if they are of a higher kind."""
    tiers: list[torch.dtype | None] = [None, None, None]
    for value in values:
        if isinstance(value, Tensor):
            tier, dtype = (0 if value.dim() else 1), value.dtype
        elif isinstance(value, complex):
            raise Declined("the OpenCL kernels do not take complex numbers")
        elif isinstance(value, (float, Real)):
            tier, dtype = 2, torch.get_default_dtype()
        else:
            tier, dtype = 2, torch.bool if isinstance(value, bool) else torch.int64
        known = tiers[tier]
        tiers[tier] = dtype if known in (None, dtype) else torch.promote_types(known, dtype)
    # `max` keeps the first of equals.
    return max((d for d in tiers if d), key=lambda d: (d.is_floating_point, d != torch.bool))


def elementwise(
    expression: str,
    inputs: Mapping[str, Any],
    *,
    dtype: torch.dtype | None = None,
    compute: torch.dtype | None = None,
    out: Tensor | None = None,
    error: str | None = None,
) -> Tensor:
    """Evaluates `expression` for each element of the broadcast inputs, tensors or numbers.

    Inputs are converted to the C type `C`, that of `compute` (by default their common dtype), and
    decimal literals take its precision. The result goes to `out`, or to a new tensor of `dtype`.
    The expression may call the functions of pointwise.cl, and `CHECK(...)` to raise `error`.
    """
    compute = compute or promote(inputs.values())
    tensors = {n: v for n, v in inputs.items() if _needs_memory(v)}
    numbers = {
        name: value.argument(compute) if isinstance(value, Real) else scalar(value, compute)
        for name, value in inputs.items()
        if name not in tensors
    }
    if out is None:
        out = result_for(list(tensors.values()), dtype or compute)
    dtypes = [t.dtype for t in (out, *tensors.values())]
    _run(expression, out, tensors, numbers, compute, dtypes, error)
    return out


def move(out: Tensor, source: Tensor | int) -> None:
    """Copies the bits of a tensor of the same width, or of one integer, into `out`."""
    bits = bits_dtype(out.dtype)
    if isinstance(source, Tensor):
        _run("a", out, {"a": source}, {}, bits, [bits, bits], None)
    else:
        _run("a", out, {}, {"a": scalar(source, bits)}, bits, [bits], None)


def result_for(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """A new tensor of the operands' broadcast shape, laid out as the CPU would."""
    shape = layout.broadcast_shape(tensors)
    if all(t.is_contiguous() for t in tensors):
        return empty(shape, dtype)
    strides = [layout.broadcast_strides(t, shape) for t in tensors]
    return empty(shape, dtype, layout.result_strides(shape, strides))


def _needs_memory(value: Any) -> bool:
    return isinstance(value, Tensor) and not (value.is_cpu and not value.dim())


def _run(
    expression: str,
    out: Tensor,
    tensors: dict[str, Tensor],
    numbers: Mapping[str, bytes | Varying],
    compute: torch.dtype,
    dtypes: list[torch.dtype],
    error: str | None,
) -> None:
    shape = list(out.shape)
    full = layout.broadcast_shape([out, *tensors.values()])
    if full != shape:
        raise RuntimeError(f"output with shape {shape} doesn't match the broadcast shape {full}")
    count = out.numel()
    if not count:
        return
    layout.check_writable(out)
    operands = [out, *(_apart_from(out, t) for t in tensors.values())]
    strides = [layout.broadcast_strides(t, shape) for t in operands]
    # Neighbouring work-items write neighbouring elements.
    order = sorted(range(len(shape)), key=lambda d: -strides[0][d])
    sizes, strides = layout.collapse(
        [shape[d] for d in order], *([s[d] for d in order] for s in strides)
    )
    built = source_program(
        _source(expression, tuple(tensors), tuple(numbers), compute, error is not None),
        UNROLL="" if current().limits.is_cpu else '_Pragma("unroll")',
        COMPUTE=compute,
        **{f"T{i}": d for i, d in enumerate(dtypes)},
    )
    rest: list[Any] = [*numbers.values(), *([index_errors(error)] if error else [])]
    for tensor, walk in zip(operands, strides, strict=True):
        rest += (tensor, walk)
    done = 0
    if count >= _VECTOR_FROM and _fits_vectors(operands, sizes, strides):
        done = count - count % 4
        built.each("quads", done // 4, 0, done, len(sizes), sizes, *rest)
    built.each("singles", count - done, done, count, len(sizes), sizes, *rest)


def _apart_from(out: Tensor, tensor: Tensor) -> Tensor:
    """The input, copied if one work-item could overwrite what another has yet to read."""
    same_elements = (
        tensor.storage_offset() == out.storage_offset()
        and tensor.element_size() == out.element_size()
        and layout.broadcast_strides(tensor, out.shape) == list(out.stride())
    )
    return tensor if same_elements or not layout.may_overlap(out, tensor) else tensor.clone()


def _fits_vectors(operands: list[Tensor], sizes: list[int], strides: list[list[int]]) -> bool:
    """Whether each four elements are, in every operand, one aligned vector or one element."""
    return (len(sizes) == 1 or sizes[-1] % 4 == 0) and all(
        walk[-1] == 0 or (walk[-1] == 1 and aligned(t) and all(s % 4 == 0 for s in walk[:-1]))
        for t, walk in zip(operands, strides, strict=True)
    )


def with_precision(source: str, compute: torch.dtype) -> str:
    """Makes decimal literals float, so that they do not drag float arithmetic into double."""
    return source if compute is torch.float64 else _DECIMAL.sub(r"\1f", source)


@functools.cache
def _source(
    expression: str,
    tensors: tuple[str, ...],
    numbers: tuple[str, ...],
    compute: torch.dtype,
    checks: bool,
) -> str:
    inputs = range(1, len(tensors) + 1)
    operands = range(len(tensors) + 1)
    fixed = [f"C {name}" for name in numbers] + ["ERRORS"] * checks
    passed = [*numbers] + ["error_flag_, error_code_"] * checks
    parameters = ", ".join(
        ["int first_", "int end_", "int rank_", "dims_t sizes_", *fixed]
        + [f"{'IN' if k else 'OUT'}(T{k}, p{k}_), dims_t walk{k}_" for k in operands]
    )

    def step(coordinate: str, dimension: str) -> str:
        return " ".join(f"at{k}_ += {coordinate} * walk{k}_.v[{dimension}];" for k in operands)

    def locate(width: int) -> str:
        return f"""
    uint rest_ = first_ + get_global_id(0) * {width};
    if (rest_ >= end_) return;
    int {", ".join(f"at{k}_ = 0, inner{k}_ = walk{k}_.v[0]" for k in operands)};
    UNROLL for (int d_ = MAX_RANK - 1; d_ > 0; d_--) {{
        if (d_ >= rank_) continue;
        uint next_ = rest_ / (uint)sizes_.v[d_], here_ = rest_ - next_ * sizes_.v[d_];
        {step("here_", "d_")}
        if (d_ == rank_ - 1) {{ {" ".join(f"inner{k}_ = walk{k}_.v[d_];" for k in operands)} }}
        rest_ = next_;
    }}
    {step("rest_", "0")}"""

    def apply(value: str) -> str:
        values = [f"TO_C({value.format(k=k)})" for k in inputs]
        return f"apply_({', '.join(values + passed)})"

    loads = "".join(
        f"\n    T{k}_C4 v{k}_ = inner{k}_ ? T{k}_LOAD4(p{k}_, at{k}_)"
        f" : (T{k}_C4)(T{k}_LOAD(p{k}_, at{k}_));"
        for k in inputs
    )
    lanes = ", ".join(apply(f"v{{k}}_.{lane}") for lane in "xyzw")
    files = (
        ("codegen/pointwise.cl", "codegen/special.cl")
        if "special_" in expression
        else "codegen/pointwise.cl"
    )
    source = f"""{read_sources(files)}
static inline T0_C apply_({", ".join([f"C {name}" for name in tensors] + fixed) or "void"}) {{
    return TO_RESULT({expression});
}}
__kernel void singles({parameters}) {{{locate(1)}
    T0_STORE(p0_, at0_, {apply("T{k}_LOAD(p{k}_, at{k}_)")});
}}
__kernel void quads({parameters}) {{{locate(4)}{loads}
    T0_C4 result_ = (T0_C4)({lanes});
    T0_STORE4(p0_, at0_, result_);
}}
"""
    return with_precision(source, compute)
