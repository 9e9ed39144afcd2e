"""The strict tolerance policy, for OpInfo's small samples: as close as `assert_close` asks.

`tolerance` has the other policy, for verifying a user's own tensors, where a false alarm would take
a sound kernel off the device.
"""

import cmath
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opshim.compare.tolerance import is_inexact, widened

# The defaults of torch.testing.assert_close, as (relative, absolute).
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}
# A result outside those may be this many times as far from the float64 result as the CPU's is.
_LEEWAY = 4

Labelled = Sequence[tuple[str, Any]]


def difference(
    actual: Labelled,
    expected: Labelled,
    precise: Callable[[], Labelled | None],
    values: bool = True,
) -> str | None:
    """Describes the first difference, if there is one.

    `precise` computes the same in float64, and is only called when rounding may be the cause.
    Without `values`, only shapes and dtypes are compared.
    """
    if len(actual) != len(expected):
        return f"{len(actual)} results, not {len(expected)}"
    for i, ((label, got), (_, want)) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(got, Tensor) or not isinstance(want, Tensor):
            if values and not _same_object(got, want):
                return f"{label}: {_brief(got)}, not {_brief(want)}"
        elif got.shape != want.shape or got.dtype != want.dtype:
            return f"{label}: {_brief(got)}, not {_brief(want)}"
        elif values and (apart := _apart(got, want)).any():
            exact = precise() if is_inexact(want) else None
            if exact and len(exact) == len(expected) and _as_accurate(got, want, exact[i][1]):
                continue
            at = tuple(apart.nonzero()[0].tolist())
            return (
                f"{label}: {got[at].item()}, not {want[at].item()}, at {list(at)} "
                f"({int(apart.sum())} of {want.numel()} differ)"
            )
    return None


def _brief(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, Tensor) else repr(value)


def _same_object(got: Any, want: Any) -> bool:
    if type(got) is not type(want):
        return False
    return bool(got == want) or (isinstance(want, (float, complex)) and cmath.isnan(got + want))


def _apart(got: Tensor, want: Tensor) -> Tensor:
    if not is_inexact(want):
        return got != want
    rtol, atol = _TOLERANCES.get(want.dtype.to_real(), (0, 0))
    return ~torch.isclose(widened(got), widened(want), rtol, atol, equal_nan=True)


def _as_accurate(got: Tensor, want: Tensor, exact: Any) -> bool:
    """Whether `got` differs from the CPU only as another order of rounding would."""
    if not isinstance(exact, Tensor) or exact.shape != want.shape:
        return False
    apart, epsilon = _apart(got, want), torch.finfo(want.dtype).eps
    got, want, exact = widened(got), widened(want), widened(exact)
    finite = want.isfinite() & exact.isfinite()
    if not (finite & got.isfinite())[apart].all():
        return False
    allowed = _LEEWAY * ((want - exact)[finite].abs().max() + epsilon * exact[finite].abs().max())
    return bool((got - exact)[apart].abs().max() <= allowed)
