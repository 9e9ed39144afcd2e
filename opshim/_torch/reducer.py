"""A Python version of the C++ half of DistributedDataParallel, which decides when to average."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import InputError


def replace_reducer(replica: Any, average: Callable[[list[Tensor]], None]) -> None:
    """Have `average(parameters)` called once at the end of each backward that `replica` syncs."""
    replica.reducer._remove_autograd_hooks()
    parameters = [p for p in replica._module_parameters if p.requires_grad]
    replica.reducer = _Reducer(parameters, average)
    # Only in this mode does forward hand over its outputs.
    replica.find_unused_parameters, replica.static_graph = True, False
    replica.register_comm_hook = _refuse_hook


def _refuse_hook(*args: Any, **kwargs: Any) -> None:
    raise InputError(
        "opshim averages this model's gradients by itself, so it can take no communication hook"
    )


class _Reducer:
    def __init__(self, parameters: list[Tensor], average: Callable[[list[Tensor]], None]) -> None:
        self._parameters, self._average = parameters, average
        self._is_due = False
        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(self._schedule)

    def prepare_for_backward(self, outputs: list[Tensor]) -> None:
        self._is_due = True
        # An output comes first. A parameter may be reached within a checkpoint's own backward,
        # whose end is too early; its hook is for a loss that does not come from the outputs.
        for output in outputs:
            if output.grad_fn is not None:
                output.register_hook(self._schedule)

    def _schedule(self, _: Tensor) -> None:
        if self._is_due:
            self._is_due = False
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(lambda: self._average(self._parameters))

    def prepare_for_forward(self) -> None:
        pass

    def _rebuild_buckets(self) -> bool:
        return False

    def _set_forward_pass_work_handle(self, *args: Any) -> None:
        raise InputError(
            "DistributedDataParallel cannot join uneven inputs on this device: "
            "give every rank the same number of batches"
        )
