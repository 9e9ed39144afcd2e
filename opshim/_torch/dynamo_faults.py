"""The ops that Dynamo takes apart before any compiler sees them, at the cost of their results.

It makes a product and a sum of `addcmul_`, for example. In float16 that product overflows before
`value` has scaled it, and on integers a fractional `value` is no longer cut.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from opshim._base.patches import around, record
from opshim._torch.dynamo import when_imported

_METHODS = ("add_", "addcmul_", "addcdiv_")
_FUNCTIONS = (torch.addcdiv, torch._foreach_lerp_)
_WIDE = (torch.float32, torch.float64)


def keep_ops_whole(stack: ExitStack, device_type: str) -> None:
    """Until `stack` closes, graphs have those ops themselves for tensors of this device."""

    def install(late: ExitStack, dynamo: Any) -> None:
        variables = dynamo.variables

        def leaves(*values: Any) -> Iterator[Any]:
            for value in (each.realize() for each in values):
                is_list = isinstance(value, variables.BaseListVariable)
                yield from leaves(*value.items) if is_list else [value]

        def stays_whole(*arguments: Any) -> bool:
            given = [*leaves(*arguments)]
            tensors = [x for x in given if isinstance(x, variables.TensorVariable)]
            if not any(x.device.type == device_type for x in tensors):
                return False
            # The whole op reads a factor that is a tensor, and that ends the graph.
            return not (given[-1] is tensors[-1] and all(x.dtype in _WIDE for x in tensors))

        @around(late, variables.TensorVariable, "call_method")
        def call_method(original: Any, x: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
            if name in _METHODS and stays_whole(x, *args, *kwargs.values()):
                with dynamo.config.patch(enable_dynamo_decompositions=False):
                    return original(x, tx, name, args, kwargs)
            return original(x, tx, name, args, kwargs)

        # Not every release asks that setting here.
        def handle(original: Any, function: Any, tx: Any, /, *args: Any, **kwargs: Any) -> Any:
            if stays_whole(*args, *kwargs.values()):
                return None
            return original(function, tx, *args, **kwargs)

        handlers = variables.TorchInGraphFunctionVariable._get_handlers()
        for function in handlers.keys() & _FUNCTIONS:
            before = {function: handlers[function]}
            record(late, f"Dynamo's handler of {function.__name__}", handlers.update, before)
            handlers[function] = partial(handle, handlers[function])

    when_imported(stack, install)
