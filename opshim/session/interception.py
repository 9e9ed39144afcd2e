"""opshim's kernels in the dispatcher: installed by the first open patch, removed by the last."""

import threading
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from opshim import compat, compiler
from opshim._torch import mode_faults
from opshim._torch.dispatcher import EXPLICIT, IMPLICIT, Kernel, Kernels, has_kernel
from opshim._torch.imports import watch_imports
from opshim._torch.ops import Op, lookup, overloads, watch_new_ops
from opshim.backends import live
from opshim.backends.registry import packages
from opshim.compat import collectives, compiling
from opshim.impls import custom
from opshim.routing import Gap, Router, call_sites, fallbacks, guards
from opshim.routing.rescue import mixes_devices
from opshim.session import scopes, signals

lock = threading.RLock()
_installed: dict[live.Backend, "_Interception"] = {}
_watchers: ExitStack | None = None


class _Interception:
    """Everything that is installed for one backend."""

    def __init__(self, backend: live.Backend) -> None:
        self.backend = backend
        self._kernels = Kernels()
        self.stack = ExitStack()
        self._guarded: set[str] = set()
        #: The stand-ins for a library that is still loading, each removable by itself.
        self._provisional: dict[str, Kernels] = {}
        self._verifying = self._watching_copies = False

    def install(self) -> None:
        backend, stack = self.backend, self.stack
        stack.enter_context(backend.patched())
        stack.callback(self._kernels.remove)
        for name in backend.missing():
            self._fill(name, self._kernels)
        mode_faults.correct_on(self._kernels, backend.key)
        router = scopes.current_router(backend)
        compat.install(stack, router)
        collectives.install(stack, router)
        if backend.native_route == "opencl":
            from opshim.devices import opencl

            opencl.install(stack, partial(_serve_declined, router))
            compiler.install(stack, partial(scopes.router_for, backend))

    def serve(self, router: Router) -> None:
        """Add what one patch needs. It stays to the end, and lets other patches' calls through."""
        for op in (*router.rules, *router.slow):
            self._guard(op)
        for name in (*router.options.force, *custom.names()):
            for op in overloads(name):
                self.add_op(op)
        if router.options.trace and not self._watching_copies and not self.backend.is_embedded:
            self._watching_copies = True
            self._kernels.intercept(fallbacks.COPY, self.backend.key, fallbacks.notice)
        # No mode sees a kernel on the Autograd key, so it is the verifier that rescues it.
        unseen = self.backend.autograd_kernels() and self.backend.native_route == "native"
        if not self._verifying and (router.options.verify or (router.options.trace and unseen)):
            from opshim.routing.verify import verifier

            self._verifying = True
            verifier.install(self.stack, scopes.current_router(self.backend))

    def add_op(self, op: Op) -> None:
        """Take in an op that the user named, or whose library was loaded inside the block."""
        backend, name = self.backend, op.name()
        if name in self._provisional and (has_kernel(name, EXPLICIT) or has_kernel(name, IMPLICIT)):
            # The library has followed its CPU kernel with one for any device.
            self._provisional.pop(name).remove()
            backend.filled.remove(name)
        if name not in backend.filled and backend.is_missing(op):
            if has_kernel(name, "CPU"):
                # Its library's backward ops may be called from C++ alone, and never be looked up.
                for other in set(backend.missing()) - backend.filled:
                    self._provisional[other] = Kernels(self.stack)
                    self._fill(other, self._provisional[other])
            elif custom.find(op):
                self._fill(name, self._kernels)
            else:
                return  # It is only defined so far. A stand-in would hide the composite to come.
        if any(scope.options.forced_route(op) for scope in scopes.of_all_threads):
            self._guard(op)

    def _fill(self, name: str, kernels: Kernels) -> None:
        backend = self.backend
        op: Any = None

        def kernel(*args: Any, **kwargs: Any) -> Any:
            nonlocal op
            if op is None:
                op = lookup(name)  # Looking up a thousand ops at the start would be slow.
            return guards.missing(scopes.router_for(backend), op, args, kwargs)

        backend.filled.add(name)
        kernels.override(name, backend.key, kernel)

    def _guard(self, op: Op) -> None:
        backend, name = self.backend, op.name()
        if name in self._guarded:
            return

        def handler(level: Any, native: Kernel, args: Any, kwargs: Any) -> Any:
            return level(scopes.router_for(backend), op, native, args, kwargs)

        self._guarded.add(name)
        has_own = name in backend.kernels()
        if name in backend.autograd_kernels() or (has_kernel(name, IMPLICIT) and not has_own):
            above = partial(handler, guards.above_autograd)
            self._kernels.intercept_above_autograd(op, backend.key, above)
        # Nothing fills a foundation, so a backend that lacks one has no kernel to guard.
        if name not in backend.filled and (has_own or name not in live.FOUNDATIONS):
            self._kernels.intercept(op, backend.key, partial(handler, guards.below_autograd))


def _serve_declined(router: Router, op: Op, args: Any, kwargs: Any, reason: str) -> Any:
    if mixes_devices(op, args, kwargs):  # The user's mistake, and no fault of the kernel.
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{router.backend.device} and cpu! (in {op.name()})"
        )
    return router.serve(op, args, kwargs, Gap("failed", reason))


def synchronise() -> None:
    """Make the dispatcher match the open patches and the backends that are present."""
    global _watchers
    with lock:
        wanted = live.present() if scopes.of_all_threads else []
        for backend in [known for known in _installed if known not in wanted]:
            _installed.pop(backend).stack.close()
        if not scopes.of_all_threads and _watchers is not None:
            watchers, _watchers = _watchers, None
            watchers.close()
        elif scopes.of_all_threads and _watchers is None:
            _watchers = _start_watching()
        for backend in wanted:
            if backend not in _installed:
                _installed[backend] = _Interception(backend)
                _installed[backend].install()
            for scope in scopes.of_all_threads:
                _installed[backend].serve(scope.router(backend))


def backend_for(device: torch.device) -> live.Backend | None:
    """The patched backend of a device. One that was loaded unannounced is patched now."""
    if device.type in ("cpu", "meta"):
        return None
    if all(backend.device_type != device.type for backend in list(_installed)):
        synchronise()
    return next((b for b in list(_installed) if b.device_type == device.type), None)


def _add_op(op: Op) -> None:
    with lock:
        for interception in list(_installed.values()):
            interception.add_op(op)


def _start_watching() -> ExitStack:
    stack = ExitStack()
    live.listeners.append(synchronise)
    stack.callback(live.listeners.remove, synchronise)
    stack.enter_context(watch_new_ops(_add_op))
    watch_imports(stack, list(packages()), lambda module: live.notify())
    signals.guard_handlers(stack)
    call_sites.follow_optimizers(stack)
    mode_faults.correct(stack)
    compiling.install(stack, lambda: any(each.options.trace for each in scopes.of_all_threads))
    return stack
