"""One model's measurements. They run in a process of its own, on CUDA first and then on OpenCL."""

import copy
import gc
import os
import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarks import workloads
from benchmarks.models import makers
from benchmarks.opencl import results, worker
from benchmarks.opencl.profiles import profile
from benchmarks.opencl.timing import Timing, timed

Figures = dict[str, Any]
_SECONDS = 0.7  # Slow steps are repeated less.
# Beside the largest gradient, what is smaller than this is rounding noise in every run.
_FLOORS = {"float32": 1e-6, "bfloat16": 1e-2}
# A call is replayed from its third time on, and it is the replay that must be checked.
_UNTIL_REPLAY = 3


class Case:
    def __init__(self, name: str) -> None:
        torch.set_num_threads(2)
        torch.manual_seed(0)
        self.name = name
        if name in workloads.NAMES:
            self.model, *self.batch = workloads.build(name, False)
            self.loss_of: Callable[..., Tensor] = lambda model, *batch: model(*batch)
        else:
            self.model, self.batch, self.loss_of = (makers.LIBRARIES | makers.RECURRENT)[name]()
        self.model.train(name != "decode")
        self.precisions = ("float32", "bfloat16")[: 1 + (name in makers.LIBRARIES)]
        self.device, self.device_name = worker.baseline()
        self.exact: list[Tensor] = []

    def open_opencl(self, cache: str | None = None) -> None:
        import opshim

        if cache:
            os.environ.update({name: os.path.join(cache, name) for name in worker.CACHES})
        self.device = opshim.device("opencl")
        self.device_name = f"OpenCL on {torch.opencl.get_device_name()}"

    def first_step(self, cache: str) -> float:
        self.open_opencl(cache)
        with self._patched():
            return timed(partial(self._step(), "float32"), self.device).seconds

    def check(self, on_opencl: bool) -> Figures:
        """Each precision's error against the baseline's float64. It also warms the steps up."""
        if on_opencl:
            self.open_opencl()
        errors = {}
        with self._patched():
            self.exact = self.exact or self._values("float64", 1)
            for precision in self.precisions:
                values = self._values(precision, _UNTIL_REPLAY if on_opencl else 1)
                errors[precision] = results.error(values, self.exact, _FLOORS[precision])
            gc.collect()
            self._memory("empty_cache")
            self.step = self._step()
            for precision in self.precisions:
                timed(partial(self.step, precision), self.device, 2)
                self._memory("empty_cache")
        return errors

    def time(self) -> Figures:
        figures: Figures = {"device": self.device_name}
        for precision in self.precisions:
            step = partial(self.step, precision)
            with self._patched() as session:
                figures[precision] = self._measure(step)
                if session is not None:
                    figures[precision]["profile"] = profile(step, self.device)
                    figures[precision]["gaps"] = [(r.op, r.route) for r in session.report.gaps]
            if session is not None and precision == "float32":
                with self._patched(trace=True):
                    figures["traced"] = self._measure(step)
        del step, self.step
        self._memory("empty_cache")
        return figures

    def _measure(self, step: Callable[[], object]) -> Figures:
        def some(most: int) -> list[Timing]:
            steps: list[Timing] = []
            while len(steps) < most and sum(each.seconds for each in steps) < _SECONDS:
                steps.append(timed(step, self.device))
            return steps

        some(3)  # The pool of buffers takes a few steps to settle.
        self._memory("reset_peak_memory_stats")
        steps = some(5)
        return statistics.median_low(steps)._asdict() | {
            "peak": self._memory("max_memory_allocated")
        }

    def _memory(self, function: str) -> Any:
        return (
            None
            if self.device.type == "cpu"
            else getattr(getattr(torch, self.device.type), function)()
        )

    def _patched(self, trace: bool = False) -> AbstractContextManager[Any]:
        if self.device.type != "opencl":
            return nullcontext()
        import opshim

        return opshim.patch(report=False, trace=trace)

    def _autocast(self, precision: str) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=precision == "bfloat16")

    def _moved(self, dtype: torch.dtype = torch.float32) -> tuple[Any, list[Tensor]]:
        batch = [x.to(dtype) if x.is_floating_point() else x for x in self.batch]
        model = copy.deepcopy(self.model).to(self.device)
        model = model.double() if dtype is torch.float64 else model
        return model, [x.to(self.device) for x in batch]

    def _step(self) -> Callable[[str], object]:
        """The loss, its backward pass, clipping and AdamW. `decode` only samples tokens."""
        if self.name in workloads.NAMES:
            own = workloads.make_step(self.name, self.device, False)
            return lambda precision: own()
        model, batch = self._moved()
        parameters = [p for p in model.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(parameters, 1e-5)

        def step(precision: str) -> None:
            with self._autocast(precision):
                loss = self.loss_of(model, *batch)
            if model.training:
                loss.backward()
                nn.utils.clip_grad_norm_(parameters, 1.0)
                optimizer.step()
                optimizer.zero_grad()

        return step

    def _values(self, precision: str, repeats: int) -> list[Tensor]:
        """The gradients, or the logits of `decode`, with nothing left to a device's generator."""
        model, batch = self._moved(torch.float64 if precision == "float64" else torch.float32)
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
        parameters = [p for p in model.parameters() if p.requires_grad]
        for _ in range(repeats):
            with self._autocast(precision), mock.patch("torch.randperm", torch.arange):
                found = self.loss_of(model, *batch) if model.training else _logits(model, *batch)
            values = torch.autograd.grad(found, parameters) if model.training else [found]
        return [value.float().cpu() for value in values]


@torch.no_grad()
def _logits(model: Any, ids: Tensor) -> Tensor:
    """Those of a prompt's last token, from the cache of the tokens before it."""
    return model(ids[:, -1:], past_key_values=model(ids[:, :-1]).past_key_values).logits


_case: list[Case] = []


def call(name: str, method: str, *args: Any) -> Any:
    """Call a method of this process's one case."""
    if not _case:
        _case.append(Case(name))
    return getattr(_case[0], method)(*args) if method else None
