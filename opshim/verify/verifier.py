"""Checks each new kind of call against the CPU, and routes around the ones that are wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opshim import scopes
from opshim._torch.arguments import tensors_in, with_tensors_for_numbers
from opshim._torch.dispatcher import Kernel, Kernels
from opshim._torch.modes import without_autograd_or_autocast, without_modes, without_torch_function
from opshim._torch.ops import Op, lookup
from opshim._torch.schema import describe
from opshim.backends.faults import fault_from_call, matches
from opshim.backends.live import Backend
from opshim.backends.rules import Condition, Fault
from opshim.errors import KernelError
from opshim.reproduction import reproduce
from opshim.routing import Gap, Router, guards
from opshim.routing.failures import is_final, message_of
from opshim.routing.router import Args, Kwargs
from opshim.routing.signatures import Memory, kind_of
from opshim.routing.state import TracedCall, claim_bytes, state, unreported_bytes
from opshim.training.limits import Limits
from opshim.verify.gradients import GradientReference, rehearse
from opshim.verify.reference import Reference, is_checkable
from opshim.verify.signatures import signature

# A signature whose results were all zeros is checked again, up to this many times in all.
_CHECKS = 3
# An op with more kinds of wrong call than this is not trusted with any.
_MOST_FAULTS = 12
_META = torch.device("meta")


class Verifier:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._checks_left: Memory[int] = Memory()
        self._faults: dict[Op, list[Fault]] = {}

    def call(self, op: Op, args: Args, kwargs: Kwargs, run: Kernel) -> Any:
        """The right result of a traced call. `run` makes the call as usual."""
        if not is_checkable(op) or _may_be_in_flight(op, args, kwargs) or _is_meta(args, kwargs):
            return run(*args, **kwargs)
        if self._router.options.float64 == "downcast" and self._is_lowered(op, args, kwargs):
            return run(*args, **kwargs)
        fault = self._fault_for(op, args, kwargs)
        key = signature(op, args, kwargs), fault and fault.avoid
        left = self._checks_left.get(key, _CHECKS)
        reference = self._reference(Reference, op, args, kwargs) if left else None
        while True:
            result, route = self._attempt(op, args, kwargs, run, fault)
            # The CPU is the reference itself, and the user's function may differ on purpose.
            if reference is None or route in ("cpu", "custom"):
                break
            with self._own_work(op), without_autograd_or_autocast():
                difference = reference.difference(result)
                if difference is None:
                    self._checks_left.remember(key, 0 if reference.is_telling() else left - 1)
                    return result
                reference.restore()
            if fault is None:
                blamed = f"by the {route} route: " if route not in (None, "native") else ""
                fault = fault_from_call(op, args, kwargs, "wrong", blamed + difference)
                if reference.only_inaccurate:
                    when = (Condition(c.arg, c.dtype, value=c.value) for c in fault.when)
                    fault = replace(fault, when=tuple(dict.fromkeys(when)))
            elif route in fault.avoid or route is None:
                raise RuntimeError(f"no route gives a right {op.name()}: {difference}")
            else:
                self._router.recorder.tally(op, "wrong", route).calls -= 1
            avoid = (*fault.avoid, route) if route else fault.avoid
            fault = self._learn(op, replace(fault, avoid=avoid))
            key = key[0], fault.avoid
        if left:
            self._checks_left.remember(key, 0)
            if reference is None and route not in ("cpu", "custom"):
                self._router.recorder.note(f"{op.name()} was not verified: the CPU cannot run it.")
        return result

    def _is_lowered(self, op: Op, args: Args, kwargs: Kwargs) -> bool:
        """Whether the call asks for float64, and gets float32 because the user chose so."""
        dtype = describe(op).bind(args, kwargs).get("dtype")
        if dtype is None and "device" in kwargs and args and isinstance(args[0], torch.Tensor):
            dtype = args[0].dtype
        return Limits(self._router).lowered(dtype) is not dtype

    def _attempt(
        self, op: Op, args: Args, kwargs: Kwargs, run: Kernel, fault: Fault | None
    ) -> tuple[Any, str | None]:
        """The result, and the route that served the op if its usual kernel did not."""
        call = state.call
        assert call is not None
        before, backend = len(call.gaps), self._router.backend
        if fault is None:
            result = run(*args, **kwargs)
        else:
            native = None if backend.is_missing(backend.kernel_of(op)) else op
            gap = Gap(fault.status, fault.reason, avoid=fault.avoid, native=native)
            result = self._router.serve(op, args, kwargs, gap)
        gaps = call.gaps[before:]
        if fault is None and any(route == "custom" for _, route in gaps):
            return result, "custom"
        own = [route for other, route in gaps if other in (op, backend.kernel_of(op))]
        return result, own[-1] if own else None

    def install(self, stack: ExitStack) -> None:
        """Stand in front of the kernels on the backend's Autograd key, which no mode sees.

        Any traced patch rescues those that raise. Only verify=True compares their values.
        """
        backend, kernels = self._router.backend, Kernels()
        stack.callback(kernels.remove)
        for op in map(lookup, backend.autograd_kernels()):
            if op is not None and is_checkable(op):
                kernels.intercept_above_autograd(op, backend.key, partial(_enter, backend, op))

    def call_above_autograd(self, op: Op, native: Kernel, args: Args, kwargs: Kwargs) -> Any:
        router = self._router
        tensors = tensors_in((*args, *kwargs.values()))
        needs_grad = tuple(torch.is_grad_enabled() and t.requires_grad for t in tensors)
        fault = self._fault_for(op, args, kwargs)
        if fault is None and guards.gap_of(router, op, native, args, kwargs) is None:
            alike = signature(op, args, kwargs) if router.options.verify else kind_of(args, kwargs)
            key = op, alike, needs_grad
            if key not in self._checks_left:
                self._checks_left.remember(key, 0)
                fault = self._check_with_gradients(op, native, args, kwargs)
        if fault is None:
            return native(*args, **kwargs)
        if any(needs_grad) or not router.options.verify:
            # The parts of a composite are traced, and so verified, one by one.
            gap = Gap(fault.status, fault.reason, avoid=fault.avoid)
            result = guards.serve_above_autograd(router, op, gap, args, kwargs)
            for route in ("decomposition", "cpu"):
                tally = router.recorder.tally(op, fault.status, route)
                if tally.calls == 1 and any(needs_grad):
                    status, backend = fault.status, router.backend
                    tally.reproduction = reproduce(op, args, kwargs, backend, status, backward=True)
            return result
        outer, state.call = state.call, TracedCall(op, router)
        try:
            with without_modes():
                return self.call(op, args, kwargs, native)
        finally:
            state.call = outer

    def _check_with_gradients(
        self, op: Op, native: Kernel, args: Args, kwargs: Kwargs
    ) -> Fault | None:
        """Once it is in the graph, a backward that raises is past rescue. So it is tried first."""
        verify = self._router.options.verify
        reference = self._reference(GradientReference, op, args, kwargs) if verify else None
        status, reason = "wrong", None
        try:
            with self._own_work(op):
                if reference is not None:
                    reason = reference.difference(native)
                elif not describe(op).is_random:
                    rehearse(op, native, args, kwargs)
        except Exception as error:
            # The real call is left to raise what is no gap, such as the user's own mistake.
            if not is_final(error) and self._reference(GradientReference, op, args, kwargs):
                status, reason = "failed", message_of(error)
        if reason is None:
            return None
        # A retry on contiguous copies would run below autograd, where this kernel is not.
        fault = replace(fault_from_call(op, args, kwargs, status, reason), avoid=("native",))
        return self._learn(op, fault)

    def _fault_for(self, op: Op, args: Args, kwargs: Kwargs) -> Fault | None:
        return next((f for f in self._faults.get(op, ()) if matches(f, op, args, kwargs)), None)

    def _learn(self, op: Op, fault: Fault) -> Fault:
        others = [other for other in self._faults.get(op, ()) if other.when != fault.when]
        if len(others) >= _MOST_FAULTS:
            avoid = {route: None for known in (fault, *others) for route in known.avoid}
            fault, others = replace(fault, when=(), avoid=tuple(avoid)), []
        self._faults[op] = [fault, *others]
        self._router.learn(fault)
        return fault

    def _reference(self, kind: Callable[..., Any], op: Op, args: Args, kwargs: Kwargs) -> Any:
        """None if the CPU refuses the call. If that is the user's mistake, the device will too."""
        try:
            with self._own_work(op), ExitStack() as stack:
                if kind is Reference:
                    stack.enter_context(without_autograd_or_autocast())
                return kind(op, with_tensors_for_numbers(op, args), kwargs)
        except KernelError:
            raise  # An earlier op's, which reading the arguments brought to light.
        except Exception:
            return None

    @contextmanager
    def _own_work(self, op: Op) -> Iterator[None]:
        """Keep a check's ops out of the report, and count its copies apart from the model's."""
        before, outer, call = unreported_bytes(), state.serving, state.call
        state.serving, state.call = (*outer, (op, "check")), TracedCall(op, self._router)
        try:
            with without_modes(), without_torch_function():
                yield
        finally:
            state.serving, state.call = outer, call
            copied = claim_bytes(before)
            self._router.recorder.checked_bytes += copied


def _enter(backend: Backend, op: Op, native: Kernel, args: Args, kwargs: Kwargs) -> Any:
    router = scopes.router_for(backend)
    if not (router.options.trace or router.options.verify) or state.serving:
        return native(*args, **kwargs)
    return router.verifier.call_above_autograd(op, native, args, kwargs)


def _is_meta(args: Args, kwargs: Kwargs) -> bool:
    """Whether the result has no values to compare."""
    return kwargs.get("device") == _META or any(tensor.is_meta for tensor in tensors_in(args))


def _may_be_in_flight(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """A non-blocking copy to the host may not have arrived when the call returns."""
    if op is torch.ops.aten.copy_.default:
        return args[0].is_cpu and (args[2:] == (True,) or kwargs.get("non_blocking", False))
    return kwargs.get("non_blocking", False) and kwargs.get("device") == torch.device("cpu")
