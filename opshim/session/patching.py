"""`patch()`: install, remove, and hand over the report."""

import atexit
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import replace
from functools import wraps
from time import perf_counter
from types import FrameType, TracebackType
from typing import Any, NamedTuple, TypeVar, cast, overload

from opshim._base.errors import InputError
from opshim._base.files import StrPath, check_writable
from opshim.backends import live
from opshim.backends.registry import built_in
from opshim.compat.collectives import path_for_rank
from opshim.report import Report, format_for
from opshim.report.schema import least_verified
from opshim.routing import options
from opshim.routing.failures import message_of
from opshim.routing.recording import Recorder, environment
from opshim.session import in_flight, interception, scopes
from opshim.session.tracing import Tracer

F = TypeVar("F", bound=Callable[..., Any])
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Block(NamedTuple):
    session: "Session"
    scope: scopes.Scope
    undo: ExitStack


class _Thread:
    """One thread's open blocks. They share its tracer, and need not end in order."""

    def __init__(self) -> None:
        self.blocks: list[_Block] = []
        self.tracer: Tracer | None = None
        self._tracing = ExitStack()

    def settle(self, beneath: bool = False) -> None:
        """Start or stop tracing, as the blocks require. Only the thread itself can."""
        if not any(block.scope.options.trace for block in self.blocks):
            self.tracer = None
            self._tracing.close()
            return
        if self.tracer is None:
            tracer = self.tracer = Tracer(scopes.of_this_thread())
            self._tracing.callback(tracer.disengage)
            live.listeners.append(tracer.follow_backends)
            self._tracing.callback(live.listeners.remove, tracer.follow_backends)
        self.tracer.engage([block.scope.options for block in self.blocks], beneath)


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = _Thread()


_local = _Local()


class Session:
    """What `patch()` returns. It can be entered many times, and its report sums them all."""

    def __init__(self, chosen: options.Options, report: bool | StrPath) -> None:
        self._options = chosen
        self._prints = report is True
        # Absolute, as the block may change the working directory.
        self._path = None if isinstance(report, bool) else path_for_rank(os.path.abspath(report))
        self._finished: dict[live.Backend, Recorder] = {}
        self._open: dict[scopes.Scope, float] = {}
        #: The thread of each open block.
        self._threads: list[_Thread] = []
        self._closed: scopes.Scope | None = None
        self._seconds = 0.0
        self._error: str | None = None
        self._stopped_in = ""
        #: How each block was verified, which an enclosing patch has a say in.
        self._verified: set[options.Verify] = set()
        self._printed: set[tuple[str, str, str]] = set()

    @property
    def reports(self) -> list[Report]:
        """One report for each backend that ran something, up to this moment."""
        with interception.lock:
            recorders = [*self._finished.values()]
            recorders += [r for scope in self._outermost() for r in scope.recorders()]
            seconds = self._seconds + sum(perf_counter() - self._open[s] for s in self._outermost())
            sums: dict[tuple[Any, ...], Recorder] = {}
            for recorder in recorders:
                backend = recorder.backend
                key = backend.name, backend.emulated, backend.version
                sums.setdefault(key, Recorder(backend)).absorb(recorder)
        facts: dict[str, Any] = {
            "traced": self._options.trace,
            "seconds": seconds,
            "error": self._error,
            "stopped_in": self._stopped_in,
        }
        facts["verified"] = least_verified([*self._verified] or [self._options.verify])
        found = [recorder.report(**facts) for recorder in sums.values()]
        # A run that avoids a saved fault cannot find it again, and may save over that very file.
        given = [fault.to_dict() for fault in self._options.added_faults]
        for report in found:
            report.faults.extend(fault for fault in given if fault not in report.faults)
        if not found:
            nothing = {"name": "cpu", "emulated": False}
            return [Report(nothing, environment=environment(), **facts)]
        # An untraced run may leave no row. A GPU that is merely present is then the worse guess.
        found.sort(key=lambda report: report.backend["name"] not in built_in())
        return [report for report in found if report.ops or report.notes] or found[-1:]

    @property
    def report(self) -> Report:
        """What has run so far. If several backends ran, it is that of the last one with gaps."""
        *others, main = sorted(self.reports, key=lambda report: bool(report.gaps))
        notes = [
            f"{other.backend_label} ran ops too, with {len(other.gaps)} gaps: see session.reports."
            for other in others
        ]
        return replace(main, notes=[*main.notes, *notes])

    def _outermost(self) -> list[scopes.Scope]:
        return [scope for scope in self._open if not self._is_inside_itself(scope)]

    def _is_inside_itself(self, scope: scopes.Scope) -> bool:
        parent = scope.parent
        return parent is not None and (parent in self._open or self._is_inside_itself(parent))

    def __enter__(self) -> "Session":
        if self._path is not None:
            check_writable(self._path)  # Now, and not after hours of training.
        thread, undo, opener = _local.thread, ExitStack(), _opener(sys._getframe(1))
        scope = undo.enter_context(self._scope(thread, opener))
        thread.blocks.append(_Block(self, scope, undo))
        self._threads.append(thread)
        # A block that can be suspended may outlive the dispatch modes that are active now.
        thread.settle(beneath=bool(opener.f_code.co_flags & _RESUMABLE))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # A generator may end on another thread than it began on.
        thread = _local.thread if _local.thread in self._threads else self._threads[-1]
        self._threads.remove(thread)
        blocks = thread.blocks
        # Several tasks may be inside one decorated function.
        mine = {block.scope: block for block in blocks if block.session is self}
        block = mine[scopes.own([*mine]) or [*mine][-1]]
        blocks.remove(block)
        with block.undo:
            _local.thread.settle()
            if thread.tracer is not None and not blocks:
                thread.tracer.release()  # It stays on the other thread, with nothing to trace.
        failed = isinstance(error, Exception)
        self._error = f"{type(error).__name__}: {message_of(error)}" if failed and error else None
        self._stopped_in = in_flight.raised_in(error if failed else None)
        if self._path is not None:
            self._save(self._path, quietly=error is not None)
        elif self._prints and not any(block.session._prints for block in blocks):
            self._print()

    @contextmanager
    def _scope(self, thread: _Thread, opener: FrameType) -> Iterator[scopes.Scope]:
        mine = scopes.of_this_thread()
        with interception.lock:
            scope = scopes.open_scope(self._options, self._closed, opener)
            self._closed = None
            self._verified.add(scope.options.verify)
            self._open[scope] = perf_counter()
        try:
            _changed(thread)
            yield scope
        finally:
            with interception.lock:
                if not self._is_inside_itself(scope):
                    self._seconds += perf_counter() - self._open[scope]
                    for recorder in scope.recorders():
                        backend = recorder.backend
                        self._finished.setdefault(backend, Recorder(backend)).absorb(recorder)
                del self._open[scope]
                scopes.close_scope(scope, mine)
                self._closed = scope
            _changed(thread)

    def _save(self, path: str, quietly: bool) -> None:
        report = self.report
        try:
            report.save(path)
        except (InputError, OSError) as error:
            report.show(sys.stderr)  # So that the run's findings are not lost.
            if not quietly:
                raise
            print(f"opshim: {error}", file=sys.stderr)

    def _print(self) -> None:
        """Print what is new, so that a decorated training step does not print at every call."""
        for report in self.reports:
            keys = {row.key for row in report.gaps}
            if not keys <= self._printed:
                self._printed |= keys
                report.show(sys.stderr)

    def __call__(self, function: F) -> F:
        """Run each call of `function` under this patch."""
        if not callable(function):
            raise InputError(f"patch() decorates a function, not {function!r:.60}")

        def plain(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            with self:
                return (yield from function(*args, **kwargs))

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        async def stream(*args: Any, **kwargs: Any) -> Any:
            with self:
                async with aclosing(function(*args, **kwargs)) as items:
                    resume, value = items.asend, None
                    while True:
                        try:
                            item = await resume(value)
                        except StopAsyncIteration:
                            return
                        try:
                            resume, value = items.asend, (yield item)
                        except GeneratorExit:
                            raise
                        except BaseException as thrown:
                            resume, value = items.athrow, thrown

        wrapper: Callable[..., Any] = plain
        if inspect.isgeneratorfunction(function):
            wrapper = generator
        elif inspect.iscoroutinefunction(function):
            wrapper = coroutine
        elif inspect.isasyncgenfunction(function):
            wrapper = stream
        return cast(F, wraps(function)(wrapper))


def _opener(caller: FrameType) -> FrameType:
    """The frame that opens a block, perhaps by way of an `ExitStack`."""
    is_relayed = caller.f_code is ExitStack.enter_context.__code__
    return caller.f_back if is_relayed and caller.f_back else caller


@atexit.register
def _leave_open_blocks() -> None:
    """End a patch that was entered for good, so that it reports, and before torch shuts down."""
    thread = _local.thread
    while thread.blocks:
        thread.blocks[-1].session.__exit__(None, None, None)
    thread.settle()


def _changed(thread: _Thread) -> None:
    if thread.tracer is not None:
        thread.tracer.forget()
    interception.synchronise()


@overload
def patch(function: F, /) -> F: ...
@overload
def patch(
    *,
    report: bool | StrPath = ...,
    trace: bool = ...,
    routes: Iterable[str] | None = ...,
    force: Mapping[Any, str] | None = ...,
    verify: options.Verify = ...,
    faults: bool | StrPath = ...,
    float64: str = ...,
) -> Session: ...
def patch(
    function: Any = None,
    /,
    *,
    report: bool | StrPath = True,
    trace: bool = True,
    routes: Iterable[str] | None = None,
    force: Mapping[Any, str] | None = None,
    verify: options.Verify = False,
    faults: bool | StrPath = True,
    float64: str = "cpu",
) -> Any:
    """Fill the gaps of every accelerator, inside a `with` block or a decorated function.

    report: True prints the report on exit if a gap was met; a path saves it; False does neither.
    trace: watch every op. False leaves native ops untouched, and fills only what is known.
    routes: the routes allowed, out of "custom", "opencl", "decomposition" and "cpu".
    force: op name to route, whether or not the backend has the op. "native" lifts a known fault.
    verify: compare each new kind of call with the CPU, and route around the wrong ones.
        "once" keeps the verdicts in the cache folder, so that later runs need not compare again.
    faults: apply the backend's known faults. A saved report's or profile's path adds its own.
    float64: where the device has none, keep such tensors on the "cpu" or "downcast" them.
    """
    if isinstance(report, (str, os.PathLike)):
        format_for(report)
    elif not isinstance(report, bool):
        raise InputError(f"report must be True, False or a file's path, not {report!r:.60}")
    session = Session(options.parse(trace, routes, force, verify, faults, float64), report)
    return session if function is None else session(function)
