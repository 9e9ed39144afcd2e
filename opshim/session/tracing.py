"""The dispatch mode: it sees each op that the model calls, counts it, and rescues it."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opshim._torch.arguments import accelerator_in
from opshim._torch.dispatcher import IMPLICIT, Kernel, composite_kernel, has_kernel, sole_kernel
from opshim._torch.modes import Mode, count_versions, honour_lazy_bits
from opshim._torch.ops import Op, direct
from opshim._torch.schema import describe
from opshim._torch.shortcuts import active_modes, is_plain
from opshim.routing import Router
from opshim.routing.call_sites import with_phase
from opshim.routing.recording import LOCATED_CALLS
from opshim.routing.rescue import Rescuer
from opshim.routing.router import TracedCall, traced
from opshim.session import in_flight, interception
from opshim.session.scopes import Scope, own


class _Watch:
    """All that the mode needs for one op on one device, so that a call costs one look-up."""

    __slots__ = ("looks", "parts", "rescue", "router", "tally", "verify")

    def __init__(self, op: Op, router: Router) -> None:
        self.router = router
        self.tally = router.native_tally(op)
        rescuer = router.helper(Rescuer)
        native, key = direct(op), router.backend.key
        # A factory's tensors do not say where it runs.
        if router.backend.native_route == "opencl" and not has_kernel(op.name(), "BackendSelect"):
            native = _without_dispatcher(native, sole_kernel(op.name(), key))
        rescue = partial(rescuer.call, op, rescuer.history(op), native)
        self.rescue = in_flight.announcing(op, rescue)
        self.verify = None
        if router.options.verify:
            from opshim.routing.verify.verifier import Verifier

            self.verify = router.helper(Verifier).call
        self.looks = LOCATED_CALLS
        # In inference mode `reshape`, `to` and the like arrive whole. They count as views, which
        # are neither rescued nor verified, yet they may copy. So their parts are traced instead.
        may_copy = describe(op).is_view and has_kernel(op.name(), IMPLICIT)
        is_taken = has_kernel(op.name(), router.backend.key)
        self.parts = composite_kernel(op) if may_copy and not is_taken else None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.rescue(args, kwargs)


def _without_dispatcher(op: Kernel, find: Callable[[], Kernel | None] | None) -> Kernel:
    """The op, calling its Python kernel directly where the dispatcher would do nothing else."""
    if find is None:
        return op

    def call(*args: Any, **kwargs: Any) -> Any:
        kernel = find()
        if kernel is None or kwargs or active_modes():
            return op(*args, **kwargs)
        for value in args:
            if type(value) is list:
                if value and not isinstance(value[0], int) and not _are_plain(value):
                    return op(*args)
            elif isinstance(value, Tensor) and not is_plain(value):
                return op(*args)
        return kernel(*args)

    return call


def _are_plain(values: list[Any]) -> bool:
    return all(is_plain(value) for value in values if isinstance(value, Tensor))


class Tracer(Mode):
    """One for each thread that has a traced patch open. It serves the running code's patch."""

    def __init__(self, scopes: list[Scope]) -> None:
        super().__init__()
        self._scopes = scopes
        self._thread = threading.get_ident()
        self.forget()

    def forget(self) -> None:
        """Call this when the innermost patch or a backend changes."""
        self._scope = self._scopes[-1] if self._scopes else None
        self._watches: dict[tuple[int, torch.device], _Watch] = {}
        self._of_scopes = {self._scope: self._watches}

    def _follow_caller(self) -> None:
        """Tasks and generators take turns. Backward's thread stays with the one that started it."""
        if threading.get_ident() == self._thread:
            self._scope = scope = own(self._scopes) or self._scopes[-1]
            self._watches = self._of_scopes.setdefault(scope, {})

    def _watch(self, op: Op, device: torch.device) -> _Watch | None:
        backend = interception.backend_for(device)
        if backend is None or self._scope is None or not isinstance(op, Op):
            return None
        # Keyed by id, since an op's own hash runs in Python. Torch keeps its ops for good.
        watch = self._watches[id(op), device] = _Watch(op, self._scope.router(backend))
        return watch

    def __torch_dispatch__(
        self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        honour_lazy_bits()
        kwargs = kwargs or {}
        first = args[0] if args else None
        device: torch.device | None
        if isinstance(first, Tensor) and not first.is_cpu:
            device = first.device
        else:
            if isinstance(first, list):
                # Only for writes: it would also make the result of `stack` a view to autograd.
                if isinstance(op, Op) and describe(op).written:
                    count_versions()
            elif type(first) is complex and op is torch.ops.aten._conj.default:
                # Torch 2.4 hands this number over in the backward of `z * 1j`, then refuses it.
                return torch.tensor(first, dtype=torch.complex128, device="cpu").conj()
            device = accelerator_in(args, kwargs)
        if device is None or (types and _has_subclass(types)):
            return op(*args, **kwargs)
        if len(self._scopes) > 1:
            self._follow_caller()
        watch = self._watches.get((id(op), device)) or self._watch(op, device)
        if watch is None:
            return op(*args, **kwargs)
        if watch.parts is not None:
            with self:
                return watch.parts(*args, **kwargs)
        if watch.looks:
            watch.looks -= 1
            watch.router.recorder.locate_node()

        outer = traced.call
        call = traced.call = TracedCall(op, watch.router)
        try:
            if watch.verify is None:
                result = watch.rescue(args, kwargs)
            else:
                result = watch.verify(op, args, kwargs, watch.run)
        finally:
            traced.call = outer
        if not call.gaps:
            tally = watch.tally
            tally.calls += 1
            tally.phases = with_phase(tally.phases)
        return result


def _has_subclass(types: Any) -> bool:
    """Whether a fake or wrapper tensor takes part: the call is then not yet the backend's."""
    return any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types)
