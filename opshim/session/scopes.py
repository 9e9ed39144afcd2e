"""The open patches, and which of them a call belongs to."""

import inspect
import sys
import threading
from collections.abc import Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any, cast

from opshim.backends.live import Backend
from opshim.routing import Router
from opshim.routing.options import Options
from opshim.routing.recording import Recorder
from opshim.routing.router import traced

_GENERATORS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
# These drive a generator whose block is meant to cover what runs while it is suspended.
_LENDERS = ("contextlib", "_pytest", "pluggy", "pytest_asyncio")


class Scope:
    """One open `with patch():` block."""

    def __init__(self, options: Options, parent: "Scope | None") -> None:
        self.options: Options = options if parent is None else options.inside(parent.options)
        self.parent = parent
        self.children: list[Scope] = []
        #: The frame of the generator that holds it open, and whose own code alone it is for.
        self.generator: FrameType | None = None
        self._routers: dict[Backend, Router] = {}

    def router(self, backend: Backend) -> Router:
        router = self._routers.get(backend)
        return router or self._routers.setdefault(backend, Router(backend, self.options))

    def resume(self, earlier: "Scope") -> None:
        """Take over a closed scope's routers, so that nothing is verified or tried twice."""
        if earlier.options == self.options:
            self._routers, earlier._routers = earlier._routers, {}
            for router in self._routers.values():
                router.recorder = Recorder(router.backend)

    def is_within(self, other: "Scope") -> bool:
        return self is other or (self.parent is not None and self.parent.is_within(other))

    def recorders(self) -> list[Recorder]:
        """Its own, and those of the patches that are open inside it."""
        own = [router.recorder for router in list(self._routers.values())]
        return own + [recorder for child in list(self.children) for recorder in child.recorders()]


class _ThreadScopes(threading.local):
    def __init__(self) -> None:
        self.scopes: list[Scope] = []


_thread = _ThreadScopes()
#: The scopes that this asyncio task or thread opened or inherited. Some may have closed since.
_of_context: ContextVar[tuple[Scope, ...]] = ContextVar("opshim scopes", default=())
#: Every thread's open scopes, oldest first.
of_all_threads: list[Scope] = []


def of_this_thread() -> list[Scope]:
    return _thread.scopes


def own(among: Sequence[Scope]) -> Scope | None:
    """Of these scopes, the innermost that the running task and generator are inside."""
    inherited = _of_context.get()
    held = {scope.generator: scope for scope in among if scope.generator is not None}
    frame: FrameType | None = sys._getframe() if held else None
    while frame is not None and frame not in held:
        frame = frame.f_back
    running = held.get(frame) if frame else None
    for scope in reversed(among):
        if scope is running:
            return scope
        is_plain = scope.generator is None and scope in inherited
        if is_plain and (running is None or scope.is_within(running)):
            return scope
    return None


def innermost() -> Scope | None:
    """The running code's scope. Code with none follows its thread's newest, or else any's."""
    scopes = of_all_threads[:]
    if len(scopes) < 2:
        return scopes[0] if scopes else None
    return own(scopes) or (_thread.scopes[-1:] or scopes)[-1]


def open_scope(options: Options, earlier: Scope | None, opener: FrameType) -> Scope:
    """`opener` is the frame with the `with` statement."""
    others = [scope for scope in of_all_threads if scope not in _thread.scopes]
    # Another task's or generator's patch does not enclose this one. Another thread's does.
    scope = Scope(options, own(of_all_threads) or (others[-1] if others else None))
    if opener.f_code.co_flags & _GENERATORS and not _is_lent(opener):
        scope.generator = opener
    if earlier is not None:
        scope.resume(earlier)
    if scope.parent is not None:
        scope.parent.children.append(scope)
    _thread.scopes.append(scope)
    of_all_threads.append(scope)
    _of_context.set((*(each for each in _of_context.get() if each in of_all_threads), scope))
    return scope


def _is_lent(generator: FrameType) -> bool:
    caller = generator.f_back
    while caller is not None and caller.f_code.co_flags & _GENERATORS:  # Through `yield from`.
        caller = caller.f_back
    return caller is not None and caller.f_globals.get("__name__", "").startswith(_LENDERS)


def close_scope(scope: Scope, mine: list[Scope]) -> None:
    mine.remove(scope)
    of_all_threads.remove(scope)
    scope.generator = None
    _of_context.set(tuple(each for each in _of_context.get() if each is not scope))
    if scope.parent is not None:
        for recorder in scope.recorders():
            scope.parent.router(recorder.backend).recorder.absorb(recorder)
        scope.parent.children.remove(scope)
    for child in list(scope.children):
        child.parent = None  # Another thread's or task's patch outlives this one.


def router_for(backend: Backend) -> Router:
    call = traced.call
    # Backward has a thread of its own, where only the mode knows whose graph is running.
    if call is not None and call.router.backend is backend:
        return call.router
    # A call on another thread can still be under way when the last patch closes.
    return (innermost() or Scope(Options(), None)).router(backend)


def current_router(backend: Backend) -> Router:
    """Stands for whichever router is the current one, in hooks that outlast a nested patch."""
    return cast(Router, _CurrentRouter(backend))


class _CurrentRouter:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(router_for(self.backend), name)
