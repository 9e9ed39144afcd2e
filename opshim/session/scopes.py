"""The open patches, and which of them a call belongs to."""

import threading
from typing import Any, cast

from opshim.backends.live import Backend
from opshim.routing import Router
from opshim.routing.options import Options
from opshim.routing.recording import Recorder
from opshim.routing.router import traced


class Scope:
    """One open `with patch():` block."""

    def __init__(self, options: Options, parent: "Scope | None") -> None:
        self.options: Options = options if parent is None else options.inside(parent.options)
        self.parent = parent
        self.children: list[Scope] = []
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

    def recorders(self) -> list[Recorder]:
        """Its own, and those of the patches that are open inside it."""
        own = [router.recorder for router in list(self._routers.values())]
        return own + [recorder for child in list(self.children) for recorder in child.recorders()]


class _ThreadScopes(threading.local):
    def __init__(self) -> None:
        self.scopes: list[Scope] = []


_thread = _ThreadScopes()
#: Every thread's open scopes, oldest first.
of_all_threads: list[Scope] = []


def of_this_thread() -> list[Scope]:
    return _thread.scopes


def innermost() -> Scope | None:
    """This thread's innermost scope. A thread that opened none follows the newest of all."""
    scopes = _thread.scopes or of_all_threads[-1:]
    return scopes[-1] if scopes else None


def open_scope(options: Options, earlier: Scope | None) -> Scope:
    scope = Scope(options, innermost())
    if earlier is not None:
        scope.resume(earlier)
    if scope.parent is not None:
        scope.parent.children.append(scope)
    _thread.scopes.append(scope)
    of_all_threads.append(scope)
    return scope


def close_scope(scope: Scope, mine: list[Scope]) -> None:
    mine.remove(scope)
    of_all_threads.remove(scope)
    if scope.parent is not None:
        for recorder in scope.recorders():
            scope.parent.router(recorder.backend).recorder.absorb(recorder)
        scope.parent.children.remove(scope)
    for child in list(scope.children):
        child.parent = None  # Another thread's patch outlives this one.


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
