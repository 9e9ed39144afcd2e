"""Checks a kernel on a backend's Autograd key, which brings its own backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opshim._torch.arguments import CPU, tensors_in, written_tensors
from opshim._torch.ops import Op
from opshim._torch.schema import describe
from opshim.backends.faults import Args, Kwargs
from opshim.compare import tolerance
from opshim.compare.saved import read
from opshim.compare.tolerance import Tolerance
from opshim.impls.host.call import HostCall


class GradientReference:
    """The CPU's results and gradients for one call. Raises if the CPU cannot run it."""

    def __init__(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self._expected = _run(op, op, args, kwargs, read)

    def difference(self, kernel: Callable[..., Any]) -> str | None:
        actual = rehearse(self.op, kernel, self.args, self.kwargs)
        inputs = tensors_in((*self.args, *self.kwargs.values()))
        for label, want in self._expected.items():
            if label not in actual:
                return f"{label}: it is undefined"
            got = read(actual[label])
            if message := tolerance.form_difference(got, want):
                return f"{label}: {message}"
            if want.numel() and not describe(self.op).is_random:
                terms = [*inputs, *self._expected.values()]
                precision = tolerance.coarsest([tensor.dtype for tensor in terms])
                allowed = Tolerance(precision, tolerance.reduction_length(terms, want))
                # Terms may cancel, and then the error is at their scale and not at the result's.
                slack = allowed.relative * want.abs().nan_to_num(0, 0, 0).max()
                if (bad := tolerance.outliers(got, want, allowed, slack)).any():
                    return f"{label}: {tolerance.describe_outliers(got, want, bad)}"
        return None


def rehearse(op: Op, kernel: Callable[..., Any], args: Args, kwargs: Kwargs) -> dict[str, Tensor]:
    """Runs forward and backward on the device, on tensors outside the program's graph."""
    return _run(op, kernel, args, kwargs, Tensor.clone if describe(op).written else Tensor.detach)


def _run(
    op: Op, function: Callable[..., Any], args: Args, kwargs: Kwargs, copy: Callable[..., Tensor]
) -> dict[str, Tensor]:
    schema = describe(op)
    leaves: dict[str, Tensor] = {}
    given = schema.given(args, kwargs)
    names = {id(t): name for name in reversed(given) for t in tensors_in([given[name]])}
    written = set(map(id, written_tensors(op, args, kwargs)))

    def fresh(tensor: Tensor) -> Tensor:
        made, name = copy(tensor.detach()), names[id(tensor)]
        if not (torch.is_grad_enabled() and tensor.requires_grad):
            return made
        leaves[name + "'" * sum(key.rstrip("'") == name for key in leaves)] = made
        made.requires_grad_()
        return made.clone() if id(tensor) in written else made

    call = HostCall(args, kwargs, fresh)
    # Checkpointing counts the tensors that a forward pass saves, and must not see these.
    with (
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        torch.random.fork_rng(devices=[]),
    ):
        results = tensors_in([call.run(function)])
        seen = {f"result {i}": result.detach() for i, result in enumerate(results, 1)}
        if outputs := [result for result in results if result.requires_grad]:
            weights = [_weights(output) for output in outputs]
            found = torch.autograd.grad(outputs, [*leaves.values()], weights, allow_unused=True)
            pairs = zip(leaves, found, strict=True)
            seen |= {f"gradient of {name}": x for name, x in pairs if x is not None}
    return seen


def _weights(output: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    host = torch.randn(output.shape, generator=generator, device=CPU).to(output.dtype)
    return host.to(output.device)
