"""Stands in front of each of a backend's kernels, and compares its calls with the CPU's.

A bad call is served by the CPU, so a kernel is never blamed for another one that it calls, and the
kernels after it still get sound input.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from opshim._base.bounded import BoundedDict
from opshim._base.errors import Declined
from opshim._torch.arguments import tensors_in
from opshim._torch.dispatcher import Kernel, Kernels
from opshim._torch.modes import without_autograd_or_autocast
from opshim._torch.ops import Op, lookup
from opshim._torch.schema import describe
from opshim.backends.faults import matches, rules_for, traits_of
from opshim.backends.live import Backend
from opshim.backends.rules import ANY_INPUT, NAN_REPAIR, Fault
from opshim.compare.gradients import GradientReference
from opshim.compare.reference import Reference, is_checkable
from opshim.compare.signatures import signature
from opshim.conformance.probe.geometry import GeometryReference, is_geometric
from opshim.conformance.probe.induction import ENDS_THE_PROCESS
from opshim.impls import repairs, structural, variants
from opshim.impls.host import differentiable, roundtrip
from opshim.routing.failures import message_of

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_FEW = 4
_COPIES = ("aten::copy_", "aten::_copy_from")
# Torch cannot hand Python a number that a kernel has wrapped on the device: the probe's own fault.
_NOT_FOR_PYTHON = "tensor.device().is_cpu() ||"


class Inspector(threading.local):
    """`announce` hears of each call before it is made, in case it is the process's last."""

    busy = False
    #: Whether the innermost kernel that is being tried has copied a tensor to the CPU.
    downloaded = False

    def __init__(self, log: Log, fatal: dict[Op, list[Fault]]) -> None:
        self.log, self.fatal = log, fatal

    def call(self, op: Op, native: Kernel, args: Args, kwargs: Kwargs) -> Any:
        if self.busy or _is_plain_copy(op, args):
            return native(*args, **kwargs)
        key = signature(op, args, kwargs) + self.log.given_nan
        status = self._known(op, key, args, kwargs)
        if status == "native":
            return native(*args, **kwargs)
        if status is not None:
            with self._own_work():
                return _serve(op, args, kwargs)
        try:
            with self._own_work():
                kind = GeometryReference if is_geometric(op) else Reference
                reference = kind(op, args, kwargs)
        except Exception as refusal:
            # Invalid input could crash a kernel, but what a kernel asks of others is its affair.
            if isinstance(refusal, Declined) or self.log.is_trying:
                return native(*args, **kwargs)
            raise
        nan = self._repair_for_nan(op, args, kwargs, reference)
        with self.log.trying(op, key, args, kwargs, nan) as verdict:
            outer, self.downloaded = self.downloaded, False
            try:
                result = native(*args, **kwargs)
                with self._own_work():
                    difference = reference.difference(result)
                if self.downloaded and not difference and not _is_download(op, args):
                    verdict("missing", "its kernel falls back to the CPU")
                else:
                    verdict("wrong", difference, reference.only_inaccurate)
            except Exception as error:
                if _NOT_FOR_PYTHON not in str(error):
                    verdict("failed", message_of(error))
            finally:
                self.downloaded = outer
        if self.log.statuses.get(key) == "native":
            return result
        with self._own_work():
            reference.restore()
            return _serve(op, args, kwargs)

    def _repair_for_nan(self, op: Op, args: Args, kwargs: Kwargs, reference: Any) -> str | None:
        """None if the call reads no NaN. Else the repair that could put it back, if any."""
        if not isinstance(reference, Reference):
            return None
        given, schema = describe(op).bind(args, kwargs), describe(op)
        inputs = tensors_in([value for name, value in given.items() if name not in schema.unread])
        with self._own_work():
            if not any(x.is_floating_point() and reference.before(x).isnan().any() for x in inputs):
                return None
            functional = variants.functional_of(op) or op
            try:
                repairs.nan_restorer(
                    functional, {n: given.get(n) for n in describe(functional).names}
                )
            except Declined:
                return ""
        return NAN_REPAIR

    def notice_download(self, native: Kernel, args: Args, kwargs: Kwargs) -> Any:
        """A handler for `copy_`. One number is how a kernel reads a size or a flag."""
        if not self.busy and args[0].is_cpu and args[0].numel() > 1:
            self.downloaded = True
        return native(*args, **kwargs)

    def call_above_autograd(self, op: Op, native: Kernel, args: Args, kwargs: Kwargs) -> Any:
        key = signature(op, args, kwargs) + any(x.requires_grad for x in tensors_in(args))
        if self.log.given_nan:  # Such a kernel has no repair, and the plain twin has tried it.
            return differentiable.run(op, args, kwargs)
        if self._known(op, key, args, kwargs) is None:
            reference = GradientReference(op, args, kwargs)
            with self.log.trying(op, key, args, kwargs) as verdict:
                try:
                    verdict("wrong", reference.difference(native))
                except Exception as error:
                    verdict("failed", message_of(error))
        if self.log.statuses.get(key) == "native":
            return native(*args, **kwargs)
        return differentiable.run(op, args, kwargs)

    def _known(self, op: Op, key: int, args: Args, kwargs: Kwargs) -> str | None:
        if any(matches(fault, op, args, kwargs) for fault in self.fatal.get(op, ())):
            return "failed"
        return self.log.statuses.get(key)

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        self.busy = True
        try:
            with without_autograd_or_autocast():
                yield
        finally:
            self.busy = False


class Log:
    """The calls that were tried, shared by the threads of forward and backward."""

    def __init__(self, announce: Callable[[dict[str, Any] | None], None]) -> None:
        self.statuses: BoundedDict[str] = BoundedDict()
        #: Whether the running sample holds NaN. Its calls are tried apart from their like.
        self.given_nan = False
        self._announce = announce
        self._counts: Counter[tuple[str, frozenset[Any], str]] = Counter()
        self._reasons: dict[tuple[str, frozenset[Any], str], str] = {}
        self._repairs: dict[str, str] = {}
        self._last_right: dict[str, list[Any]] = {}
        self._open: list[dict[str, Any] | None] = [None]
        self._verdicts: list[Callable[..., None]] = []

    @property
    def is_trying(self) -> bool:
        return self._open[-1] is not None

    @contextmanager
    def trying(
        self, op: Op, key: int, args: Args, kwargs: Kwargs, nan: str | None = None
    ) -> Iterator[Callable[..., None]]:
        """Gives a function that takes a status and its reason, which is None if all is well.

        `nan` is None for a call that reads no NaN, and else the repair for it, which may be empty.
        """
        name, traits = op.name(), traits_of(op, args, kwargs)
        largest = max((tensor.numel() for tensor in tensors_in(args)), default=_FEW)
        is_small = largest < _FEW and not is_geometric(op)

        def verdict(status: str, reason: str | None, at_any_layout: bool = False) -> None:
            status = status if reason else "native"
            kept = frozenset(t for t in traits if not at_any_layout or t[1] in ("dtype", "value"))
            # A kernel can be right on a few elements by luck, and its rule must not spare them.
            if not reason and (is_small or nan is not None):
                kept = frozenset()
            for_nan = nan is not None and status == "wrong" and not at_any_layout
            if for_nan:
                kept |= {(ANY_INPUT, "nan", True)}
                self._repairs[name] = self._repairs.get(name, NAN_REPAIR) and (nan or "")
            if not for_nan or self.given_nan:  # A chance NaN must not stand for the plain calls.
                self.statuses.remember(key, status)
            self._counts[name, kept, status] += 1
            if reason:
                self._reasons.setdefault((name, kept, status), reason)
            elif kept:
                self._last_right[name] = list(traits)

        # A crash loses the entry's other calls. The last right one shows what set this one apart.
        self._open.append({"op": name, "traits": [*traits], "right": self._last_right.get(name)})
        self._verdicts.append(verdict)
        self._announce(self._open[-1])
        try:
            yield verdict
        finally:
            self._open.pop()
            self._verdicts.pop()
            self._announce(self._open[-1])

    def blame_open_call(self) -> bool:
        """Record that the innermost open call has aborted. False if there is none."""
        verdicts, self._verdicts, self._open = self._verdicts, [], [None]
        if verdicts:
            verdicts[-1]("aborts", ENDS_THE_PROCESS)
        return bool(verdicts)

    def take(self) -> list[dict[str, Any]]:
        """The calls since the last time, with those of equal traits and status counted together."""
        trials = [
            {"op": op, "traits": [*traits], "status": status, "calls": calls}
            | {
                "reason": self._reasons.get((op, traits, status), ""),
                "repair": self._repairs.get(op, ""),
            }
            for (op, traits, status), calls in self._counts.items()
        ]
        self._counts.clear()
        self._reasons.clear()
        return trials


def install(kernels: Kernels, backend: Backend, log: Log, fatal: list[Fault]) -> None:
    inspector = Inspector(log, rules_for(fatal, None))
    # Where the patch makes all views itself, the backend's own are never asked for.
    views_key = None if backend.profile and backend.profile.loses_writes else backend.key
    for names, key, handler in (
        (backend.kernels(), backend.key, inspector.call),
        (backend.autograd_kernels(), "Autograd" + backend.key, inspector.call_above_autograd),
    ):
        ops = filter(None, map(lookup, sorted(names)))
        for op in dict.fromkeys(map(backend.callable_form, ops)):
            if is_checkable(op) or (is_geometric(op) and key == views_key):
                kernels.intercept(op, key, partial(handler, op))
    kernels.intercept(torch.ops.aten.copy_.default, backend.key, inspector.notice_download)


def _is_plain_copy(op: Op, args: Args) -> bool:
    """The transfer that every check is built on, and so has to trust."""
    if op.name() not in _COPIES:
        return False
    a, b = args[:2]
    same = a.dtype == b.dtype and a.shape == b.shape
    return same and a.is_cpu != b.is_cpu and a.is_contiguous() and b.is_contiguous()


def _is_download(op: Op, args: Args) -> bool:
    is_copy = op.name() in _COPIES and any(tensor.is_cpu for tensor in args[:2])
    return is_copy or op.name() in ("aten::_to_copy", "aten::_to_cpu")


def _serve(op: Op, args: Args, kwargs: Kwargs) -> Any:
    metadata_only = structural.find(op) if is_geometric(op) else None
    return metadata_only(*args, **kwargs) if metadata_only else roundtrip.run(op, args, kwargs)
