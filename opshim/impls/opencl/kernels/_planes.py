"""Kernels that treat the last dimensions of a tensor as an image, and every image alike.

Where a window lies along one axis does not depend on the other axes. So the host works that out
for each axis, as small tables, and one kernel serves every size, stride, padding and mode.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from opshim.impls.opencl.codegen.loops import each
from opshim.impls.opencl.codegen.operands import Argument, is_large, source, target, write
from opshim.impls.opencl.kernels._checks import accumulator, empty_as, expect, expect_floats
from opshim.impls.opencl.runtime.api import constant, limits, to_device

Array = np.ndarray[Any, Any]

# A launch plan keeps its tables. A few larger ones would use up all that plans may hold.
_KEPT_TABLE = 1 << 20
_BUNDLE = 4
# Windows are short, and a loop unrolled for long ones spends its time deciding what is left over.
ROLLED = '_Pragma("unroll 1")'


def table(values: Array, dtype: torch.dtype = torch.int32) -> Tensor:
    if len(values) <= _KEPT_TABLE:
        return constant(np.ascontiguousarray(values), dtype)
    return to_device(torch.from_numpy(values).to(dtype))


def per_axis(name: str, tables: Sequence[Array]) -> dict[str, Tensor]:
    """Operands `name0`, `name1`, ... that each vary along one of the last dimensions."""
    parts = table(np.concatenate(tables)).split([len(values) for values in tables])
    return {
        f"{name}{axis}": part.view(len(part), *[1] * (len(parts) - 1 - axis))
        for axis, part in enumerate(parts)
    }


def expect_images(x: Tensor, axes: int, batched: bool = False) -> None:
    expect(x.dim() in (axes + 1 + batched, axes + 2), f"channels of {axes} dimensions")
    expect(all(x.shape[-axes - 1 :]), "no empty dimension but the batch")


def each_pixel(
    axes: int,
    body: str,
    results: Mapping[str, Tensor],
    images: Mapping[str, Tensor],
    compute: torch.dtype,
    arguments: dict[str, Argument],
    steps: int,
    bundle: bool = True,
) -> None:
    """Run `body` at each pixel of `results`, for `PLANES` channels at once.

    Several channels share the work on the tables and keep more loads in flight. Inside
    `EACH_PLANE`, `name_put(value)` sets a result, and `name_pixel(offset)` reads an image.
    `steps` is the most pixels that it reads of one channel.
    """
    shape = list(next(iter(results.values())).shape)
    channel = len(shape) - axes - 1
    planes = _BUNDLE if bundle and shape[channel] % _BUNDLE == 0 else 1
    planes = planes if is_large(int(np.prod(shape))) else 1
    shape[channel] //= planes
    helpers = [
        f"#define PLANES {planes}",
        '#define EACH_PLANE _Pragma("unroll") for (int p = 0; p < PLANES; p++)',
    ]
    operands: dict[str, Argument] = {}
    for name, tensor in {**results, **images}.items():
        strides = list(tensor.stride())
        operands[f"{name}_plane"] = strides[channel]
        strides[channel] *= planes
        if name in results:
            operands[name] = target(tensor, strides)
            helpers.append(f"#define {name}_put(v) {name}_set(p * {name}_plane, v)")
        else:
            operands[name] = source(tensor, strides[: channel + 1] + [0] * axes)
            helpers.append(f"#define {name}_pixel(i) {name}_get(p * {name}_plane + (i))")
    text = "\n".join(helpers)
    more, steps = operands | arguments, steps * planes
    each(shape, body, compute=compute, helpers=text, vectorize=False, steps=steps, more=more)


class Taps(NamedTuple):
    """A sparse matrix along one axis: `out[rows] += weights * x[columns]`, in order of rows."""

    rows: Array
    columns: Array
    weights: Array
    size: int  # of the result

    @classmethod
    def of(cls, columns: Array, weights: Any = 1.0, valid: Any = True) -> "Taps":
        """From arrays with a row for each result and a column for each tap."""
        rows = np.arange(len(columns))[:, None]
        rows, columns, weights, valid = np.broadcast_arrays(rows, columns, weights, valid)
        return cls(rows[valid], columns[valid].astype(np.int64), weights[valid], len(rows))

    def transposed(self, size: int) -> "Taps":
        order = np.argsort(self.columns, kind="stable")
        return Taps(self.columns[order], self.rows[order], self.weights[order], size)

    @property
    def longest(self) -> int:
        return int(np.bincount(self.rows, minlength=1).max())

    def halves(self) -> list["Taps"]:
        """Two matrices with rows half as long, whose sum is this one."""
        return [
            Taps(self.rows[i::2], self.columns[i::2], self.weights[i::2], self.size) for i in (0, 1)
        ]


def pick(x: Tensor, columns: Sequence[Array]) -> Tensor:
    """The pixels at these coordinates of each axis."""
    axes = len(columns)
    out = empty_as(x, [*x.shape[:-axes], *map(len, columns)])
    offsets = [c * stride for c, stride in zip(columns, x.stride()[-axes:], strict=True)]
    places = per_axis("place", offsets)
    origins = [*x.stride()[:-axes], *[0] * axes]
    body = f"out = x_get({' + '.join(places)});"
    each(out.shape, body, out=write(out), x=source(x, origins), more=places)
    return out


def resample(x: Tensor, taps: Sequence[Taps], like: Tensor | None = None) -> Tensor:
    """Apply a matrix to each axis. The result is channels-last if `like`, or else `x`, is."""
    expect_floats(x)
    axes, compute = len(taps), accumulator(x.dtype)
    out = empty_as(x if like is None else like, [*x.shape[:-axes], *(t.size for t in taps)])
    lengths = [one.longest for one in taps]
    if math.prod(lengths) > limits().longest_loop:
        cut, x = lengths.index(max(lengths)), x.to(compute)
        halves = ([*taps[:cut], half, *taps[cut + 1 :]] for half in taps[cut].halves())
        first, second = (resample(x, half) for half in halves)
        return out.copy_(first + second)
    bounds, before = [], 0
    for one in taps:
        bounds.append(before + np.searchsorted(one.rows, np.arange(one.size + 1)))
        before += len(one.rows)
    places = [t.columns * stride for t, stride in zip(taps, x.stride()[-axes:], strict=True)]
    term = f"x_pixel({' + '.join(f'place{axis}' for axis in range(axes))})"
    body = ""
    for axis in reversed(range(axes)):
        body = f"""C total{axis}[PLANES] = {{0}};
        {ROLLED} for (int tap{axis} = first{axis}; tap{axis} < last{axis}; tap{axis}++) {{
            const int place{axis} = places_get(tap{axis});
            const C weight{axis} = weights_get(tap{axis});
            {body}
            EACH_PLANE total{axis}[p] += weight{axis} * {term};
        }}"""
        term = f"total{axis}[p]"
    each_pixel(
        axes,
        f"{body}\nEACH_PLANE out_put({term});",
        {"out": out},
        {"x": x},
        compute,
        {
            "places": source(table(np.concatenate(places))),
            "weights": source(table(np.concatenate([t.weights for t in taps]), compute)),
            **per_axis("first", [b[:-1] for b in bounds]),
            **per_axis("last", [b[1:] for b in bounds]),
        },
        math.prod(lengths),
    )
    return out


def resample_backward(
    grad: Tensor, taps: Sequence[Taps], shape: Sequence[int], like: Tensor | None = None
) -> Tensor:
    """The gradient of `resample` or `pick`, whose input had this shape. It only gathers."""
    axes = len(taps)
    expected = (*shape[:-axes], *(t.size for t in taps))
    expect(grad.shape == expected, "a gradient of the output's shape")
    transposed = [t.transposed(n) for t, n in zip(taps, shape[-axes:], strict=True)]
    return resample(grad, transposed, like)
