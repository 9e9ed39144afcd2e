"""Sums, products, extremes, moments and vector norms."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from opshim.impls.opencl.codegen.folds import Pass, fold, sums
from opshim.impls.opencl.codegen.operands import Argument, ramp, write
from opshim.impls.opencl.kernels._checks import (
    accumulator,
    converted,
    expect,
    expect_alike,
    expect_floats,
)
from opshim.impls.opencl.runtime.api import aten, empty, kernel
from opshim.impls.shapes import wrap_dim

Dims = int | Sequence[int] | None

_PRODUCT = Pass((("C", "total", "1"),), "a.total *= x;", "a.total *= b.total;")
# Welford's update and Chan's merge: a sum of squares would cancel when the mean is large. The
# mean is kept as `origin + drift`, whose extra digits stand in for the CPU's double.
MOMENTS = Pass(
    (("int", "seen", "0"), ("C", "origin", "0"), ("C", "drift", "0"), ("C", "spread", "0")),
    """if (!a.seen && isfinite((C)x)) a.origin = x;
    const C shifted = x - a.origin, delta = shifted - a.drift;
    a.drift += delta / ++a.seen;
    a.spread += delta * (shifted - a.drift);""",
    """if (!a.seen) return b;
    if (!b.seen) return a;
    const C delta = (b.origin - a.origin) + (b.drift - a.drift);
    const C share = (C)b.seen / (a.seen + b.seen), drift = a.drift + delta * share;
    const C origin = isfinite(drift) ? a.origin + drift : 0;
    a.drift = drift - (origin - a.origin);
    a.origin = origin;
    a.spread += b.spread + delta * delta * a.seen * share;
    a.seen += b.seen;""",
    "const C centre = origin + drift;",
)


def _first_extreme(beats: str) -> Pass:
    """NaN beats every number, and of equal values the first wins."""
    take = f"""
        const bool tie = value == a.best || (IS_NAN(value) && IS_NAN(a.best));
        if (tie ? place < a.first : IS_NAN(value) || value {beats} a.best) {{
            a.best = value;
            a.first = place;
        }}"""
    worst = "ACC_LOWEST" if beats == ">" else "ACC_HIGHEST"
    return Pass(
        (("C", "best", worst), ("int", "first", "INT_MAX")),
        f"const C value = x; {take}",
        f"const C value = b.best; const int place = b.first; {take}",
    )


class Reduction:
    """The shapes of one reduction of `x`. No dimensions at all means every dimension."""

    def __init__(self, x: Tensor, dim: Dims, keepdim: bool) -> None:
        listed = [dim] if isinstance(dim, int) else dim or range(x.dim())
        dims = {wrap_dim(d, x.dim()) for d in listed}
        expect(len(dims) == len(listed), "each dimension once")
        self.x = x
        self.dims = sorted(dims) if x.dim() else []
        self.count = math.prod(x.shape[d] for d in self.dims)
        self.kept = [1 if d in dims else n for d, n in enumerate(x.shape)]
        self.shape = self.kept if keepdim else [n for d, n in enumerate(x.shape) if d not in dims]

    def run(
        self,
        passes: Sequence[Pass],
        finish: str,
        results: dict[str, torch.dtype],
        compute: torch.dtype,
        **inner: Argument,
    ) -> list[Tensor]:
        outputs = {name: empty(self.shape, dtype) for name, dtype in results.items()}
        fold(
            self.x.shape,
            self.dims,
            *passes,
            inner={"x": self.x, **inner},
            outer={name: write(out.view(self.kept)) for name, out in outputs.items()},
            finish=finish,
            compute=compute,
        )
        return list(outputs.values())

    def value(self, one: Pass, result: str, dtype: torch.dtype, **inner: Argument) -> Tensor:
        return self.run([one], f"out = {result};", {"out": dtype}, accumulator(dtype), **inner)[0]


def total_dtype(x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (x.dtype if x.is_floating_point() else torch.int64)


def _total(one: Pass, x: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    dtype = total_dtype(x, dtype)
    result = "total != 0" if dtype == torch.bool else "total"
    return Reduction(converted(x, dtype), dim, keepdim).value(one, result, dtype)


@kernel(aten.sum.default, aten.sum.dim_IntList)
def sum_(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    if total_dtype(x, dtype).is_floating_point:
        return _scaled_sum(x, dim, keepdim, dtype or x.dtype, average=False)
    return _total(sums(total="x"), x, dim, keepdim, dtype)


@kernel(aten.mean.default, aten.mean.dim)
def mean(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    expect((dtype or x.dtype).is_floating_point, "a floating-point result")
    return _scaled_sum(x, dim, keepdim, dtype or x.dtype, average=True)


def _scaled_sum(x: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype, average: bool) -> Tensor:
    rows = Reduction(converted(x, dtype), dim, keepdim)
    divisor = float(rows.count if average else 1)
    return rows.value(sums(total="x"), "total / divisor", dtype, divisor=divisor)


@kernel(aten.nansum.default)
def nansum(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    if x.is_floating_point() and not total_dtype(x, dtype).is_floating_point:
        x = x.masked_fill(x != x, 0)
    return _total(sums(total="IS_NAN(x) ? 0 : x"), x, dim, keepdim, dtype)


@kernel(aten.prod.default, aten.prod.dim_int)
def prod(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    return _total(_PRODUCT, x, dim, keepdim, dtype)


@kernel(aten.trace.default)
def trace(x: Tensor) -> Tensor:
    expect(x.dim() == 2 and x.dtype != torch.bool, "a matrix of numbers")
    return sum_(x.diagonal())


def extreme(
    beats: str, x: Tensor, dim: Dims = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    rows = Reduction(x, dim, keepdim)
    expect(rows.count, "something to choose from")
    places = [
        math.prod(x.shape[later] for later in rows.dims if later > d) * (d in rows.dims)
        for d in range(x.dim())
    ]
    values, indices = rows.run(
        [_first_extreme(beats)],
        "out = best; index = first;",
        {"out": x.dtype, "index": torch.int64},
        accumulator(x.dtype),
        place=ramp(places),
    )
    return values, indices


def _extreme_value(beats: str, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return extreme(beats, x, dim, keepdim)[0]


def _extreme_index(beats: str, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    expect(x.dtype != torch.bool, "numbers")
    return extreme(beats, x, dim, keepdim)[1]


kernel(aten.max.dim)(partial(extreme, ">"))
kernel(aten.min.dim)(partial(extreme, "<"))
kernel(aten.max.default, aten.amax.default)(partial(_extreme_value, ">"))
kernel(aten.min.default, aten.amin.default)(partial(_extreme_value, "<"))
kernel(aten.argmax.default)(partial(_extreme_index, ">"))
kernel(aten.argmin.default)(partial(_extreme_index, "<"))


@kernel(aten.aminmax.default)
def aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _extreme_value("<", x, dim, keepdim), _extreme_value(">", x, dim, keepdim)


def _truth(every: bool, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    if dim is not None and not isinstance(dim, int) and not dim:
        # Unlike the other reductions, these take an empty list to mean no dimension.
        x, dim, keepdim = x.unsqueeze(0), 0, False
    rows = Reduction(x, dim, keepdim)
    dtype = torch.uint8 if x.dtype == torch.uint8 else torch.bool
    return rows.value(
        sums(total="x != 0"), "total >= least", dtype, least=rows.count if every else 1
    )


kernel(aten.all.default, aten.all.dim, aten.all.dims)(partial(_truth, True))
kernel(aten.any.default, aten.any.dim, aten.any.dims)(partial(_truth, False))


@kernel(aten.count_nonzero.dim_IntList)
def count_nonzero(x: Tensor, dim: Sequence[int]) -> Tensor:
    return Reduction(x, dim, False).value(sums(total="x != 0"), "total", torch.int64)


def _spread(
    root: bool,
    with_mean: bool,
    x: Tensor,
    dim: Dims = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    expect_floats(x)
    rows = Reduction(x, dim, keepdim)
    spread, centre = rows.run(
        [MOMENTS],
        "out = root ? sqrt(spread / divisor) : spread / divisor; mean = seen ? centre : NAN;",
        {"out": x.dtype, "mean": x.dtype},
        accumulator(x.dtype),
        divisor=float(max(rows.count - (1 if correction is None else correction), 0)),
        root=root,
    )
    return (spread, centre) if with_mean else spread


kernel(aten.var.correction)(partial(_spread, False, False))
kernel(aten.std.correction)(partial(_spread, True, False))
kernel(aten.var_mean.correction)(partial(_spread, False, True))
kernel(aten.std_mean.correction)(partial(_spread, True, True))


def _p_norm(
    rows: Reduction, order: float, dtype: torch.dtype, of: str, **inner: Argument
) -> Tensor:
    """The `order`-norm of the C expression `of` along each row."""
    size = f"fabs((C)({of}))"
    if math.isinf(order):
        beats, start = (">", "0") if order > 0 else ("<", "INFINITY")
        take = f"if (IS_NAN(value) || value {beats} a.total) a.total = value;"
        one = Pass(
            (("C", "total", start),),
            f"const C value = {size}; {take}",
            f"const C value = b.total; {take}",
        )
        return rows.value(one, "total", dtype, **inner)
    if order == 2:
        return rows.value(sums(total=f"{size} * {size}"), "sqrt(total)", dtype, **inner)
    if order in (0, 1):
        return rows.value(sums(total=size if order else f"{size} != 0"), "total", dtype, **inner)
    powers = sums(total=f"pow({size}, order)")
    return rows.value(powers, "pow(total, 1 / order)", dtype, order=float(order), **inner)


@kernel(aten.linalg_vector_norm.default, aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dim_dtype)
def vector_norm(
    x: Tensor,
    order: float | None = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    expect_floats(x)
    order = 2 if order is None else order
    dtype = dtype or x.dtype
    expect(torch.promote_types(x.dtype, dtype) == dtype, "a dtype that holds the input")
    rows = Reduction(x, dim, keepdim)
    expect(rows.count or 0 <= order < math.inf, "elements, for a norm with no identity")
    return _p_norm(rows, order, dtype, "x")


@kernel(aten._cdist_forward.default)
def cdist(x: Tensor, y: Tensor, order: float, mode: int | None) -> Tensor:
    expect_floats(x, y)
    expect(min(x.dim(), y.dim()) >= 2 and x.shape[-1] == y.shape[-1], "points of one length")
    expect(order >= 0, "an order that is not negative")
    x, y = torch.broadcast_tensors(x.unsqueeze(-2), y.unsqueeze(-3))
    rows = Reduction(x, -1, False)
    if order == 0:  # unlike the norm, it passes NaN on
        return rows.value(sums(total="IS_NAN(x - y) ? NAN : x != y"), "total", x.dtype, y=y)
    return _p_norm(rows, order, x.dtype, "x - y", y=y)


@kernel(aten.equal.default, replay=False)
def equal(x: Tensor, y: Tensor) -> bool:
    expect_alike(x, y)
    if x.shape != y.shape:
        return False
    return not Reduction(x, None, False).value(sums(total="x != y"), "total", torch.int64, y=y)
