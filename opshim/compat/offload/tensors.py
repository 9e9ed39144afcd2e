"""Tensors that belong on a device but stay on the CPU, because the device cannot hold them.

They are real CPU tensors, so autograd needs no help. Only their class marks them: it sees each
later call, fetches the call's device tensors, and sends the results that fit back to the device.
"""

import copy
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from opshim._base.errors import UnsupportedOpError
from opshim._torch.arguments import CPU, map_tensors, tensors_in
from opshim._torch.identity import is_inside_a_mode, without_subclasses
from opshim._torch.layouts import memory_ids
from opshim._torch.temporaries import is_temporary, references
from opshim.compat.offload.calls import FunctionCall, with_seeds_beside
from opshim.compat.offload.mirrors import Mirror, mirrors_of
from opshim.impls.host.differentiable import DifferentiableCall
from opshim.routing import Gap, Router
from opshim.routing.limits import Limits
from opshim.routing.state import state

_offloaders: dict[str, "Offloader"] = {}


def real(tensor: Tensor) -> Tensor:
    return tensor.real.clone()


def imag(tensor: Tensor) -> Tensor:
    return tensor.imag.clone()


_PARTS = {Tensor.real.__get__: real, Tensor.imag.__get__: imag}  # type: ignore[attr-defined]


class OffloadedTensor(Tensor):
    """Outside `patch()` it acts as the CPU tensor that it is."""

    home: ClassVar[torch.device]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        offloader = _offloaders.get(cls.home.type)
        # A mode works below autograd, where no tensor may change its device.
        if offloader is not None and not is_inside_a_mode():
            if (
                func in _PARTS
                and id(args[0]) == offloader.newest
                and is_temporary(references(args))
            ):
                # Nobody can see a write to this view in its base, so a copy will do.
                return offloader.follow(_PARTS[func], args, {}, cls.home)
            return offloader.follow(func, args, kwargs or {}, cls.home)
        with without_subclasses():
            result = func(*args, **(kwargs or {}))
        # `nn.Parameter(tensor)` insists on it.
        return mark(result, cls.home) if func is Tensor.detach else result

    def _plain(self) -> Tensor:
        with without_subclasses():
            if offloader := _offloaders.get(self.home.type):
                offloader.refresh([self], offloader.limits.objection_to(self))
            plain = self.detach()
            if isinstance(self, nn.Parameter):
                return nn.Parameter(plain, self.requires_grad)
            return plain.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # As a plain tensor, so that the checkpoint opens without opshim.
        plain = self._plain()
        vars(plain).update({k: v for k, v in vars(self).items() if k != "_is_param"})
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        plain = self._plain()
        vars(plain).update(vars(self))
        return mark(copy.deepcopy(plain, memo), self.home)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{Tensor.__repr__(self._plain().detach())} (on the CPU for {self.home})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)


@cache
def _class_for(home: torch.device, is_parameter: bool) -> type:
    if is_parameter:
        return type("OffloadedParameter", (_class_for(home, False), nn.Parameter), {})
    return type("OffloadedTensor", (OffloadedTensor,), {"home": home})


def mark(tensor: Tensor, home: torch.device) -> Tensor:
    """Offload a CPU tensor, in place. One of another library's class keeps that class."""
    if type(tensor) in (Tensor, nn.Parameter):
        tensor.__class__ = _class_for(home, type(tensor) is nn.Parameter)
    return tensor


def unmark(tensor: Tensor) -> None:
    if isinstance(tensor, OffloadedTensor):
        plain: Any = nn.Parameter if nn.Parameter in type(tensor).__mro__ else Tensor
        tensor.__class__ = plain


class Offloader:
    """Runs on the CPU, and reports, the calls that involve what one backend cannot hold."""

    def __init__(self, router: Router) -> None:
        self.router = router
        self.limits = Limits(router)
        self.device_type: str = router.backend.device_type
        #: The id of the last call's result, if that has memory of its own. It has no views yet.
        self.newest = 0
        #: Each is called once, before the first tensor of its dtype reaches the device.
        self.before_first: dict[torch.dtype, Callable[[], None]] = {}

    def admit(self, dtype: torch.dtype) -> None:
        """Call this before making a tensor on the device."""
        if prepare := self.before_first.pop(dtype, None):
            prepare()

    def open(self, stack: ExitStack) -> None:
        _offloaders[self.device_type] = self
        stack.callback(_offloaders.pop, self.device_type)

    def follow(self, func: Callable[..., Any], args: Any, kwargs: Any, home: torch.device) -> Any:
        """Serve a call that has an offloaded tensor among its arguments."""
        self.newest = 0
        with without_subclasses():
            call = FunctionCall(func, args, kwargs)
            if call.reads_no_data:
                result = func(*args, **with_seeds_beside(call.tensors, kwargs, Tensor.to))
                return _map_result(lambda t: mark(t, home) if t.is_cpu else t, result)
            offloaded = [tensor for tensor in call.tensors if isinstance(tensor, OffloadedTensor)]
            objection = next(filter(None, map(self.limits.objection_to, offloaded)), "")
            self.refresh(offloaded, objection)
            if call.sets_attribute and not isinstance(args[0], OffloadedTensor):
                # Set on a copy of the tensor, the attribute would be lost.
                return func(args[0], args[1] if objection else self._land(args[1], home))
            if objection or call.sets_attribute or not any(map(self._is_on_device, call.tensors)):
                return self._run(call, home, objection)
            return self._run_on_device(call, home)

    def refresh(self, tensors: Sequence[Tensor], objection: str) -> None:
        """Bring up to date those of the tensors that are views of a device's tensor."""
        for mirror, view in mirrors_of(tensors):
            if mirror.refresh(view):
                self.report("aten::copy_", objection, mirror.nbytes)
            else:
                self.router.record_check(mirror.nbytes)

    def run(self, func: Any, args: Any, kwargs: Any, home: torch.device, objection: str) -> Any:
        """Serve a call whose result `home` cannot hold, for the reason `objection`."""
        if state.trial is not None:
            state.trial.fail(f"the device cannot hold {objection}")
        with without_subclasses():
            home = torch.device(home.type, home.index or 0)
            return self._run(FunctionCall(func, args, kwargs), home, objection)

    def report(self, name: str, objection: str, copied: int = 0, seconds: float = 0.0) -> None:
        reason = f"the device cannot hold {objection or 'the tensor that this is a view of'}"
        status = "missing" if objection == "sparse tensors" else "failed"
        if "cpu" not in self.router.options.routes:
            self.router.record(name, (), {}, Gap(status, reason), "none")
            raise UnsupportedOpError(f"{name}: {reason}, and the cpu route is not allowed")
        write = partial(self.limits.reproduction, objection) if objection else None
        gap = Gap(status, reason, reproduce=write)
        self.router.record(name, (), {}, gap, "cpu", seconds, copied)

    def _run(self, call: FunctionCall, home: torch.device, objection: str) -> Any:
        started = time.perf_counter()
        destination = call.destination()
        leaves = destination is not None and destination.type != self.device_type
        if isinstance(call.args[0] if call.args else None, OffloadedTensor) and leaves:
            # A real `.cpu()` makes a new tensor, and the old one must stay marked.
            result = call.run()
            return result.clone() if result is call.args[0] else result
        call.redirect(self.device_type)
        trip = DifferentiableCall(call.args, call.kwargs, self._to_host)
        result = trip.run(call.func)
        copies = trip.copies
        written = [copies[id(tensor)] for tensor in trip.written if id(tensor) in copies]
        given = {id(tensor): tensor for tensor in tensors_in((*trip.args, *trip.kwargs.values()))}
        given.update((id(host), tensor) for tensor, host in written)
        shared = set().union(
            *(memory_ids(t) for t in call.tensors if isinstance(t, OffloadedTensor))
        )
        made = [t for t in tensors_in([result]) if id(t) not in given and t.is_cpu]
        # A view must go on sharing its base's memory, so it stays even if it would fit.
        new = {id(t): t for t in made if not memory_ids(t) or not memory_ids(t) <= shared}
        if new or copies or trip.written:
            copied = sum(host.nbytes for _, host in (*copies.values(), *written))
            copied += sum(t.nbytes for t in new.values() if not self.limits.objection_to(t))
            self.report(call.name, objection, copied, time.perf_counter() - started)
        self._write_through_mirrors(trip.written, objection)
        viewed = set().union(*(memory_ids(t) for t in made if self.limits.objection_to(t)))
        for tensor, host in copies.values():
            if host.numel() and memory_ids(host) & viewed and not call.moves:
                Mirror(tensor, host)

        def settle(tensor: Tensor) -> Tensor:
            if id(tensor) in given or leaves or not tensor.is_cpu:
                return given.get(id(tensor), tensor)
            stays = id(tensor) not in new or self.limits.objection_to(tensor)
            return mark(tensor, home) if stays else self._land(tensor, destination or home)

        if call.moves and result is trip.args[0] and not isinstance(result, OffloadedTensor):
            # A CPU tensor that was asked to go to the device: the original must stay unmarked.
            result = result.clone()
            new[id(result)] = result
        self.newest = id(result) if id(result) in new else 0
        return _map_result(settle, result)

    def _run_on_device(self, call: FunctionCall, home: torch.device) -> Any:
        """For offloaded tensors that would fit, and stay only because they are views."""

        def fetch(tensor: Tensor) -> Tensor:
            return self._land(tensor, home) if isinstance(tensor, OffloadedTensor) else tensor

        trip = DifferentiableCall(call.args, call.kwargs, fetch)
        result = trip.run(call.func)
        if written := [tensor for tensor in trip.written if id(tensor) in trip.copies]:
            self.report(call.name, "", sum(tensor.nbytes for tensor in written))
            self._write_through_mirrors(written, "")
            return trip.results(result, lambda tensor: tensor)
        return result

    def _write_through_mirrors(self, written: list[Tensor], objection: str) -> None:
        for mirror, view in mirrors_of(written):
            self.report("aten::copy_", objection, mirror.nbytes)
            mirror.write_back(view)

    def _to_host(self, tensor: Tensor) -> Tensor:
        return tensor.to(CPU) if self._is_on_device(tensor) else tensor

    def _is_on_device(self, tensor: Tensor) -> bool:
        return tensor.device.type == self.device_type

    def _land(self, tensor: Tensor, device: torch.device) -> Tensor:
        dtype = self.limits.lowered(tensor.dtype)
        if tensor.is_leaf and tensor.requires_grad and not isinstance(tensor, OffloadedTensor):
            return tensor.detach().to(dtype).to(device).requires_grad_()
        return tensor.resolve_conj().resolve_neg().to(dtype).to(device)


def _map_result(change: Callable[[Tensor], Tensor], result: Any) -> Any:
    """A result that holds no tensor, such as a dictionary of hooks, keeps its identity."""
    return map_tensors(change, result) if tensors_in([result]) else result
