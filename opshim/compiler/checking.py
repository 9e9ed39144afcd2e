"""`verify` for a plan. Its ops have been compared with the CPU, so it is compared with them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opshim._torch.arguments import map_tensors, tensors_in
from opshim.compare import noise, tolerance
from opshim.routing import Gap, Router

_NAME = "opshim::compiled_graph"
Run = Callable[[list[Any]], list[Any]]


def checked(
    router: Router,
    inputs: list[Any],
    written: Sequence[int],
    plan: Callable[[], list[Any]],
    one_by_one: Run,
) -> tuple[list[Any], bool]:
    """The right results, and whether the plan gave them. `written` are positions in `inputs`."""
    before = [each.clone() if i in written else each for i, each in enumerate(inputs)]
    random_state = torch.get_rng_state()

    def reference(change: Callable[[Tensor], Tensor] | None = None) -> tuple[list[Any], list[Any]]:
        given = [each.clone() if i in written else each for i, each in enumerate(before)]
        if change is not None:
            given = map_tensors(lambda x: change(x.cpu()).to(x.device), given)
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(random_state)
            return one_by_one(given), [given[i] for i in written]

    results = plan()
    with router.checking(torch.ops.aten.equal.default):
        expected, updated = reference()
        values = _on_host([results, [inputs[i] for i in written]]), _on_host([expected, updated])
        shaken = partial(noise.measure, lambda how: _on_host(reference(how)), values[1])
        difference = _difference(*values, shaken)
    if difference is None:
        return results, True
    router.record(_NAME, (), {}, Gap("wrong", difference), "opencl")
    for position, value in zip(written, updated, strict=True):
        inputs[position].copy_(value)
    return expected, False


def _on_host(values: Sequence[Any]) -> list[Tensor]:
    return [tensor.cpu() for tensor in tensors_in(values)]


def _difference(
    actual: list[Tensor], expected: list[Tensor], measure_noise: Callable[[], list[Tensor | None]]
) -> str | None:
    precision = tolerance.coarsest([each.dtype for each in expected])
    allowed, shifts = tolerance.Tolerance(precision), None
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if not want.numel() or not tolerance.outliers(got, want, allowed, None).any():
            continue
        # Fused kernels round a little differently, and many layers magnify that.
        shifts = shifts or measure_noise()
        shift = shifts[index]
        slack = None if shift is None else noise.slack(shift.amax(), allowed, pointwise=True)
        if (bad := tolerance.outliers(got, want, allowed, slack)).any():
            found = tolerance.describe_outliers(got, want, bad, "those of its ops")
            return f"result {index + 1} of the fused kernels: {found}"
    return None
