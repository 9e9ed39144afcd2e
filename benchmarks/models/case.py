"""One model's measurements on one side, CUDA or OpenCL, in a process of its own."""

import copy
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
from opshim.routing.recording import LOCATED_CALLS

Figures = dict[str, Any]
_SECONDS_A_TURN = 0.25  # Slow steps are repeated less.
# Beside the largest gradient, what is smaller than this is rounding noise in every run.
_FLOORS = {"float32": 1e-6, "bfloat16": 1e-2}
# A call is replayed from its third time on, and it is the replay that must be checked.
_UNTIL_REPLAY = 3


class Step:
    """The loss, its backward pass, clipping and AdamW. `decode` only samples tokens."""

    def __init__(self, model: Any, batch: list[Tensor], loss_of: Callable[..., Tensor]) -> None:
        self.model, self.batch, self.loss_of = model, batch, loss_of
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self._optimizer = torch.optim.AdamW(self.parameters, 1e-5)
        self.is_compiled = False

    def __call__(self, precision: str) -> None:
        with _autocast(self.batch[0].device, precision):
            loss = self.loss_of(self.model, *self.batch)
        if self.model.training:
            loss.backward()
            nn.utils.clip_grad_norm_(self.parameters, 1.0)
            self._optimizer.step()
            self._optimizer.zero_grad()

    @contextmanager
    def compiled(self) -> Iterator[None]:
        """Dynamo keeps what it has compiled, from one such block to the next."""
        model, self.is_compiled = self.model, True
        if model.training:
            self.model = torch.compile(model)  # `compile()` does nothing to a bare Sequential.
        else:
            model.compile()  # `generate` would go around a wrapper.
        try:
            yield
        finally:
            self.model, model._compiled_call_impl = model, None

    def values(self, precision: str) -> list[Tensor]:
        """The gradients, or the logits of `decode`, from one seed and so with dropout on."""
        torch.manual_seed(0)
        with _autocast(self.batch[0].device, precision):
            run = self.loss_of if self.model.training else _generated_logits
            found = run(self.model, *self.batch)
        values = torch.autograd.grad(found, self.parameters) if self.model.training else found
        return [value.float().cpu() for value in values]


def _autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16")


class Case:
    def __init__(self, name: str, cache: str | None = None) -> None:
        if cache:
            worker.keep_caches_in(cache, "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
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
        self.step: Any = None

    def open_opencl(self) -> None:
        import opshim

        self.device = opshim.device("opencl")
        self.device_name = f"OpenCL on {torch.opencl.get_device_name()}"

    def first_step(self) -> float:
        self.open_opencl()
        with self._patched():
            return timed(partial(self._step(), "float32"), self.device).seconds

    def warm_up(self) -> None:
        self.open_opencl()
        with self._patched():
            self.step = self._step()
            for _ in range(_UNTIL_REPLAY + 1):
                timed(partial(self.step, "float32"), self.device)

    def first_compiled_step(self, on_opencl: bool) -> float | None:
        """On the baseline's device, that is Inductor's."""
        if self.name not in makers.LIBRARIES:
            return None
        if on_opencl:
            self.open_opencl()
        with self._patched():
            step = self.step = self._step()
            with step.compiled():
                return timed(partial(step, "float32"), self.device).seconds

    def check_compiled(self) -> Figures:
        """Each precision's error against the eager step's. It also warms the steps up."""
        errors, step = {}, self.step
        for precision in self.precisions if step is not None and step.is_compiled else ():
            with self._patched():
                with step.compiled():
                    timed(partial(step, precision), self.device, _UNTIL_REPLAY)
                    values = step.values(precision)
                errors[precision] = results.error(
                    values, step.values(precision), _FLOORS[precision]
                )
                self._memory("empty_cache")
        return errors

    def save_exact(self, folder: str) -> None:
        """The baseline's results in float64, for both sides to be checked against."""
        torch.save(self._values("float64", 1), os.path.join(folder, f"{self.name}.pt"))

    def check(self, on_opencl: bool, folder: str) -> Figures:
        """Each precision's error. It also warms the steps up."""
        if on_opencl:
            self.open_opencl()
        errors, exact = {}, torch.load(os.path.join(folder, f"{self.name}.pt"), mmap=True)
        with self._patched():
            for precision in self.precisions:
                values = self._values(precision, _UNTIL_REPLAY if on_opencl else 1)
                errors[precision] = results.error(values, exact, _FLOORS[precision])
            gc.collect()
            self._memory("empty_cache")
            self.step = self.step or self._step()
            for precision in self.precisions:
                timed(partial(self.step, precision), self.device, 2)
                self._memory("empty_cache")
        return errors

    def survey(self) -> Figures:
        """By run: its peak of memory, and on OpenCL its kernels and gaps."""
        runs = [*self.precisions]
        if getattr(self.step, "is_compiled", False):
            runs += [f"compiled {precision}" for precision in self.precisions]
        figures: Figures = {"traced": {}} if self.device.type == "opencl" else {}
        for run in runs:
            self._memory("empty_cache")  # Or bfloat16 would borrow float32's larger buffers.
            with self._running(run) as (step, session):
                timed(step, self.device, 2)  # The pool of buffers takes a few steps to settle.
                self._memory("reset_peak_memory_stats")
                timed(step, self.device, 2)
                figures[run] = {"peak": self._memory("max_memory_allocated")}
                if session is not None:
                    figures[run]["profile"] = profile(step, self.device)
                    figures[run]["gaps"] = [(r.op, r.route) for r in session.report.gaps]
        return {"device": self.device_name, "runs": figures}

    def turn(self, run: str) -> list[Timing]:
        """A few steps, after some that are not timed."""

        def some(most: int, seconds: float) -> list[Timing]:
            steps = [timed(step, self.device)]
            while len(steps) < most and sum(each.seconds for each in steps) < seconds:
                steps.append(timed(step, self.device))
            return steps

        with self._running(run) as (step, _):
            # A traced patch also looks up the module and line of each op's first calls.
            some(LOCATED_CALLS if run == "traced" else 1, 2 * _SECONDS_A_TURN)
            return some(5, _SECONDS_A_TURN)

    def release(self) -> None:
        self.step = None
        gc.collect()
        self._memory("empty_cache")

    @contextmanager
    def _running(self, run: str) -> Iterator[tuple[Callable[[], object], Any]]:
        """The step and the patch of a run, such as `traced` or `compiled bfloat16`."""
        precision = "float32" if run == "traced" else run.split()[-1]
        compiled = self.step.compiled() if run.startswith("compiled") else nullcontext()
        with self._patched(trace=run == "traced") as session, compiled:
            yield partial(self.step, precision), session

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

    def _moved(self, dtype: torch.dtype = torch.float32) -> tuple[Any, list[Tensor]]:
        batch = [x.to(dtype) if x.is_floating_point() else x for x in self.batch]
        model = copy.deepcopy(self.model).to(self.device)
        model = model.double() if dtype is torch.float64 else model
        return model, [x.to(self.device) for x in batch]

    def _step(self) -> Any:
        if self.name in workloads.NAMES:
            own = workloads.make_step(self.name, self.device, False)
            return lambda precision: own()
        return Step(*self._moved(), self.loss_of)

    def _values(self, precision: str, repeats: int) -> list[Tensor]:
        """The gradients, or the logits of `decode`, with nothing left to a device's generator."""
        model, batch = self._moved(torch.float64 if precision == "float64" else torch.float32)
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
        parameters = [p for p in model.parameters() if p.requires_grad]
        for _ in range(repeats):
            with _autocast(self.device, precision), mock.patch("torch.randperm", torch.arange):
                found = self.loss_of(model, *batch) if model.training else _logits(model, *batch)
            values = torch.autograd.grad(found, parameters) if model.training else [found]
        return [value.float().cpu() for value in values]


@torch.no_grad()
def _logits(model: Any, ids: Tensor) -> Tensor:
    """Those of a prompt's last token, from the cache of the tokens before it."""
    return model(ids[:, -1:], past_key_values=model(ids[:, :-1]).past_key_values).logits


def _generated_logits(model: Any, ids: Tensor) -> list[Tensor]:
    """Those of a few steps of `generate`, with the tokens fixed so that no rounding changes one."""
    options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    fixed = {"prefix_allowed_tokens_fn": lambda *_: [7], "max_new_tokens": 4}
    return list(model.generate(ids, **options, **fixed).logits)


_case: list[Case] = []


def call(name: str, cache: str | None, method: str, *args: Any) -> Any:
    """Call a method of this process's one case."""
    if not _case:
        _case.append(Case(name, cache))
    return getattr(_case[0], method)(*args) if method else None
