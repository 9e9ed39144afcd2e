"""Dynamo has answers of its own about CUDA. Under a redirect they must be those of eager code."""

from contextlib import ExitStack
from typing import Any

import torch

from opshim._base.patches import around
from opshim._torch.dynamo import when_imported


def follow_redirect(stack: ExitStack, device: torch.device) -> None:
    def install(late: ExitStack, dynamo: Any) -> None:
        variables = dynamo.variables
        constant = variables.ConstantVariable.create

        @around(late, variables.TensorVariable, "method_attr_is_cuda")
        def is_cuda(original: Any, self: Any, tx: Any) -> Any:
            fake = self.as_proxy().node.meta["example_value"]
            return constant(_as_traced_code(tx, "subject.is_cuda", fake))

        @around(late, variables.TensorVariable, "call_method")
        def call_method(original: Any, self: Any, tx: Any, name: str, *rest: Any) -> Any:
            if name == "cuda":
                return original(self, tx, "to", [constant(device)], {})
            return original(self, tx, name, *rest)

        @around(late, variables.TorchInGraphFunctionVariable, "call_function")
        def call_function(original: Any, self: Any, tx: Any, *rest: Any) -> Any:
            if self.value is torch.cuda.is_available:
                return constant(_as_traced_code(tx, "subject()", self.value))
            return original(self, tx, *rest)

    when_imported(stack, install)


def _as_traced_code(tx: Any, expression: str, subject: Any) -> Any:
    """The answer depends on whose code asks, so the question comes from a frame like that one."""
    names = {"__name__": tx.f_globals.get("__name__"), "subject": subject}
    return eval(compile(expression, tx.f_code.co_filename, "eval"), names)
