"""Checks a kernel on a backend's Autograd key, which brings its own backward pass."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opshim._torch.arguments import map_tensors, tensors_in
from opshim._torch.ops import Op
from opshim._torch.schema import describe
from opshim.impls import transfer
from opshim.verify import tolerance
from opshim.verify.reference import read
from opshim.verify.tolerance import Tolerance

_CPU = torch.device("cpu")


class GradientReference:
    """The CPU's results and gradients for one call. Raises if the CPU cannot run it.

    Both sides work on tensors of their own, so the program's graph and data are left alone.
    """

    def __init__(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self._wants_grad = torch.is_grad_enabled()
        self._expected = self._run(op, read)

    def difference(self, kernel: Callable[..., Any]) -> str | None:
        actual = self._run(kernel, Tensor.clone if describe(self.op).written else Tensor.detach)
        inputs = tensors_in((*self.args, *self.kwargs.values()))
        for label, want in self._expected.items():
            got = actual.get(label)
            if got is None:
                return f"{label}: it is undefined"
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

    def _run(
        self, function: Callable[..., Any], copy: Callable[[Tensor], Tensor]
    ) -> dict[str, Tensor]:
        schema = describe(self.op)
        leaves: dict[str, Tensor] = {}

        def stand_in(name: str, value: Any) -> Any:
            def fresh(tensor: Tensor) -> Tensor:
                made = copy(tensor.detach())
                if not (self._wants_grad and tensor.requires_grad):
                    return made
                leaves[name + "'" * sum(key.startswith(name) for key in leaves)] = made
                made.requires_grad_()
                return made.clone() if name in schema.written else made

            return map_tensors(fresh, value)

        args = [stand_in(name, value) for name, value in zip(schema.names, self.args, strict=False)]
        kwargs = {name: stand_in(name, value) for name, value in self.kwargs.items()}
        # Checkpointing counts the tensors that a forward pass saves, and must not see these.
        with (
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
            torch.random.fork_rng(devices=[]),
        ):
            results = tensors_in([function(*args, **kwargs)])
            seen = {f"result {i}": read(result.detach()) for i, result in enumerate(results, 1)}
            outputs = [result for result in results if result.requires_grad]
            if outputs:
                weights = [_weights(output) for output in outputs]
                found = torch.autograd.grad(outputs, [*leaves.values()], weights, allow_unused=True)
                pairs = zip(leaves, found, strict=True)
                seen |= {f"gradient of {name}": read(x) for name, x in pairs if x is not None}
        return seen


def _weights(output: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    host = torch.randn(output.shape, generator=generator, device=_CPU).to(output.dtype)
    return host if output.is_cpu else transfer.to_device(host, output.device)
