"""Checks each new kind of call against the CPU, and routes around the ones that are wrong."""

import logging
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opshim._base.errors import KernelError, raise_if_signalled
from opshim._torch.arguments import accelerator_in, tensors_in, with_tensors_for_numbers
from opshim._torch.dispatcher import Kernel, Kernels
from opshim._torch.modes import without_autograd_or_autocast, without_modes
from opshim._torch.ops import Op, lookup
from opshim._torch.schema import describe
from opshim.backends.faults import fault_from_call
from opshim.backends.rules import Condition, Fault
from opshim.compare.gradients import GradientReference, rehearse
from opshim.compare.reference import Reference, is_checkable
from opshim.compare.signatures import kind, signature
from opshim.impls import opencl
from opshim.routing import Gap, Router, guards, speed
from opshim.routing.failures import is_bug, is_final, message_of
from opshim.routing.gaps import Args, Kwargs
from opshim.routing.limits import Limits
from opshim.routing.reproduction import reproduce
from opshim.routing.rescue import Rescuer, mixes_devices
from opshim.routing.router import TracedCall, traced
from opshim.routing.signatures import kind_of
from opshim.routing.state import state
from opshim.routing.verify.circumstances import setup_of, switches
from opshim.routing.verify.findings import Findings
from opshim.routing.verify.verdicts import Verdicts

_log = logging.getLogger(__name__)
_META = torch.device("meta")


class Verifier:
    def __init__(self, router: Router) -> None:
        self._router = router
        #: Those of each device and each state of torch's switches.
        self._findings: dict[Hashable, Findings] = {}
        self._limits = Limits(router)

    def call(self, op: Op, args: Args, kwargs: Kwargs, run: Kernel) -> Any:
        """The right result of a traced call. `run` makes the call as usual."""
        if not is_checkable(op) or _may_be_in_flight(op, args, kwargs) or _is_meta(args, kwargs):
            return run(*args, **kwargs)
        if self._limits.dense and self._is_lowered(op, args, kwargs):
            return run(*args, **kwargs)
        findings = self._findings_for(args, kwargs)
        fault = self._fault_for(findings, op, args, kwargs)
        alike = self._alike(op, args, kwargs)
        if not findings.is_due((alike, fault and fault.avoid)):
            return self._attempt(op, args, kwargs, run, fault)[0]
        reference = self._reference(Reference, op, args, kwargs)
        is_diverted = self._is_diverted(op, args, kwargs, run)
        while True:
            result, route = self._attempt(op, args, kwargs, run, fault)
            # The user's function may differ on purpose.
            if reference is None or route == "custom":
                break
            if route == "cpu" and not (fault or is_diverted):
                route = None  # A backend's kernel that goes through the CPU can still be wrong.
            with self._router.checking(op), without_autograd_or_autocast():
                # A round trip is the reference itself, but it has to write to the device too.
                is_trip = route == "cpu"
                difference = reference.lost_write() if is_trip else reference.difference(result)
                if difference is None:
                    break
                reference.restore()
            if route == "cpu" or (fault is not None and (route in fault.avoid or route is None)):
                raise RuntimeError(f"no route gives a right {op.name()}: {difference}")
            if fault is None:
                blamed = f"by the {route} route: " if route not in (None, "native") else ""
                fault = fault_from_call(op, args, kwargs, "wrong", blamed + difference)
                if reference.only_inaccurate:
                    when = (Condition(c.arg, c.dtype, value=c.value) for c in fault.when)
                    fault = replace(fault, when=tuple(dict.fromkeys(when)))
            elif route is not None:
                # The call was counted for a route whose result is now thrown away.
                self._router.record(op.name(), (), {}, Gap("wrong"), route, calls=-1)
            avoid = (*fault.avoid, route) if route else fault.avoid
            fault = self._learn(findings, replace(fault, avoid=avoid))
        # Only now: a fault that no route cures would stop every like call of every later run.
        findings.keep(fault)
        key = alike, fault and fault.avoid
        if reference is None or route == "custom":
            findings.settle(key)
            if route not in ("cpu", "custom"):
                self._router.recorder.note(f"{op.name()} was not verified: the CPU cannot run it.")
        else:
            with self._router.checking(op):
                for_good = route == "cpu" or reference.is_telling()
            findings.settle(key, for_good, bool(findings.verdicts) and self._will_recur(op, route))
        return result

    def _findings_for(self, args: Args, kwargs: Kwargs) -> Findings:
        router = self._router
        device = accelerator_in(args, kwargs) or router.backend.device
        key = (device.index or 0, switches(device.type)) if router.options.verify else None
        if key not in self._findings:
            verdicts = None
            if key and router.options.verify == "once":
                setup = repr((setup_of(router, key[0]), key[1]))
                # The router's recorder is a new one each time that its session is entered.
                verdicts = Verdicts(setup, lambda text: router.recorder.note(text))
            self._findings[key] = Findings(verdicts)
        return self._findings[key]

    def _alike(self, op: Op, args: Args, kwargs: Kwargs) -> Hashable:
        """Equal for the calls that one check stands for."""
        router = self._router
        if router.options.verify != "once":
            return signature(op, args, kwargs)
        # A rule may divert some calls of a kind, by their size or values, and not the others.
        rule = router.fault_for(op, args, kwargs)
        is_slow = speed.is_slow(router, op, args, kwargs)
        return kind(op, args, kwargs), rule and rule.when, is_slow

    def _is_diverted(self, op: Op, args: Args, kwargs: Kwargs, run: Kernel) -> bool:
        """Whether the call is known not to reach a kernel of the backend."""
        router, backend = self._router, self._router.backend
        if backend.is_missing(backend.kernel_of(op)):
            return True
        return guards.gap_of(router, op, run, args, kwargs) is not None

    def _will_recur(self, op: Op, route: str | None) -> bool:
        """Whether a later run of the same setup is sure to serve such a call in the same way."""
        router, backend, call = self._router, self._router.backend, traced.call
        assert call is not None
        if call.gaps and router.helper(Rescuer).history(op).failures:
            return False  # The kernel raised, but may take the call at another size.
        if backend.native_route == "opencl" or opencl.shares_buffers(backend):
            return all(taken != "custom" for _, taken in call.gaps)
        # Staged products run on an OpenCL driver that is no part of the setup, and may come and go.
        if route == "cpu" and "opencl" in router.options.routes and opencl.find(op, backend, False):
            return False
        return all(taken not in ("custom", "opencl") for _, taken in call.gaps)

    def _is_lowered(self, op: Op, args: Args, kwargs: Kwargs) -> bool:
        """Whether the call asks for a dtype that float32 stands for on the device."""
        dtype = describe(op).bind(args, kwargs).get("dtype")
        if dtype is None and "device" in kwargs and args and isinstance(args[0], torch.Tensor):
            dtype = args[0].dtype
        if dtype is None and "device" in kwargs:
            dtype = torch.get_default_dtype()
        return self._limits.lowered(dtype) is not dtype

    def _attempt(
        self, op: Op, args: Args, kwargs: Kwargs, run: Kernel, fault: Fault | None
    ) -> tuple[Any, str | None]:
        """The result, and the route that served the op if its usual kernel did not."""
        call = traced.call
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

    def call_above_autograd(self, op: Op, native: Kernel, args: Args, kwargs: Kwargs) -> Any:
        router = self._router
        tensors = tensors_in((*args, *kwargs.values()))
        needs_grad = tuple(torch.is_grad_enabled() and t.requires_grad for t in tensors)
        findings = self._findings_for(args, kwargs)
        fault = self._fault_for(findings, op, args, kwargs)
        if fault is None and guards.gap_of(router, op, native, args, kwargs) is None:
            verify = router.options.verify
            alike = self._alike(op, args, kwargs) if verify else (op, kind_of(args, kwargs))
            key = alike, "gradients", needs_grad
            if findings.is_due(key):
                findings.settle(key)
                fault, was_compared = self._check_with_gradients(op, native, args, kwargs)
                if fault is not None:
                    fault = self._learn(findings, fault)
                    findings.keep(fault)
                else:
                    findings.settle(key, lasting=was_compared)
        if fault is None:
            return native(*args, **kwargs)
        if any(needs_grad) or not router.options.verify:
            # The parts of a composite are traced, and so verified, one by one.
            write = partial(reproduce, op, args, kwargs, router.backend, fault.status, True)
            gap = Gap(fault.status, fault.reason, avoid=fault.avoid)
            gap = gap._replace(reproduce=write) if any(needs_grad) else gap
            return guards.serve_above_autograd(router, op, gap, args, kwargs)
        outer, traced.call = traced.call, TracedCall(op, router)
        try:
            with without_modes():
                return self.call(op, args, kwargs, native)
        finally:
            traced.call = outer

    def _check_with_gradients(
        self, op: Op, native: Kernel, args: Args, kwargs: Kwargs
    ) -> tuple[Fault | None, bool]:
        """The fault, and whether the results were compared with the CPU's.

        Once it is in the graph, a backward that raises is past rescue. So it is tried first.
        """
        verify = self._router.options.verify
        reference = self._reference(GradientReference, op, args, kwargs) if verify else None
        status, reason = "wrong", None
        try:
            with self._router.checking(op):
                if reference is not None:
                    reason = reference.difference(native)
                elif not describe(op).is_random:
                    rehearse(op, native, args, kwargs)
        except Exception as error:
            reference = None
            if self._is_own_bug(op, error):
                return None, False
            # The real call is left to raise what is no gap, such as the user's own mistake.
            is_mistake = is_final(error) or mixes_devices(op, args, kwargs)
            if not is_mistake and self._reference(GradientReference, op, args, kwargs):
                status, reason = "failed", message_of(error)
        if reason is None:
            return None, reference is not None
        # A retry on contiguous copies would run below autograd, where this kernel is not.
        fault = replace(fault_from_call(op, args, kwargs, status, reason), avoid=("native",))
        return fault, reference is not None

    def _fault_for(self, findings: Findings, op: Op, args: Args, kwargs: Kwargs) -> Fault | None:
        fault = findings.fault_for(op, args, kwargs)
        if fault is not None:
            self._router.learn(fault)  # One from an earlier run belongs in this report too.
        return fault

    def _learn(self, findings: Findings, fault: Fault) -> Fault:
        fault = findings.add(fault)
        self._router.learn(fault)
        return fault

    def _reference(self, make: Callable[..., Any], op: Op, args: Args, kwargs: Kwargs) -> Any:
        """None if the CPU refuses the call. If that is the user's mistake, the device will too."""
        try:
            with self._router.checking(op), ExitStack() as stack:
                if make is Reference:
                    stack.enter_context(without_autograd_or_autocast())
                return make(op, with_tensors_for_numbers(op, args), kwargs)
        except KernelError:
            raise  # An earlier op's, which reading the arguments brought to light.
        except Exception as error:
            self._is_own_bug(op, error)
            return None

    def _is_own_bug(self, op: Op, error: Exception) -> bool:
        """Record what a check raised. A bug of the verifier's says nothing about the kernel."""
        raise_if_signalled(error)
        _log.debug("The check of %s raised", op._name, exc_info=error)
        if found := is_bug(error):
            self._router.record_bug(f"the check of {op._name}", error)
        return found


def install(stack: ExitStack, router: Router) -> None:
    """Stand in front of the kernels on the backend's Autograd key, which no mode sees.

    Any traced patch rescues those that raise. Only a verified one compares their values.
    """
    backend, kernels = router.backend, Kernels(stack)
    for op in map(lookup, backend.autograd_kernels()):
        if op is not None and is_checkable(op):
            kernels.intercept_above_autograd(op, backend.key, partial(_enter, router, op))


def _enter(router: Router, op: Op, native: Kernel, args: Args, kwargs: Kwargs) -> Any:
    if not (router.options.trace or router.options.verify) or state.serving:
        return native(*args, **kwargs)
    return router.helper(Verifier).call_above_autograd(op, native, args, kwargs)


def _is_meta(args: Args, kwargs: Kwargs) -> bool:
    """Whether the result has no values to compare."""
    return kwargs.get("device") == _META or any(tensor.is_meta for tensor in tensors_in(args))


def _may_be_in_flight(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """A non-blocking copy to the host may not have arrived when the call returns."""
    if op is torch.ops.aten.copy_.default:
        return args[0].is_cpu and (args[2:] == (True,) or kwargs.get("non_blocking", False))
    return kwargs.get("non_blocking", False) and kwargs.get("device") == torch.device("cpu")
