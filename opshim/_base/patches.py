"""The registry of every change that opshim makes to torch, to libraries and to Python.

A patch lasts until its `ExitStack` is closed, and stacks may close in any order. If someone else
has wrapped a patched attribute since, theirs stays, and opshim's passes their calls straight on.
"""

import logging
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from inspect import isroutine
from typing import Any

from opshim._base import references, wrappers

Function = Callable[..., Any]

#: The stack for changes that cannot be undone, such as claiming torch's slot for a backend.
PERMANENT = ExitStack()

_log = logging.getLogger(__name__)
_ABSENT = object()


@dataclass(eq=False)
class Patch:
    name: str
    #: The module that made it.
    source: str
    stack: ExitStack
    #: For an attribute: what was put there, what it wraps, and what to put back.
    value: Any = _ABSENT
    original: Any = None
    before: Any = _ABSENT


_active: list[Patch] = []
#: Removed wrappers that someone may still hold, each with its original.
_removed: list[tuple[weakref.ref[Any], Any]] = []


def active() -> list[Patch]:
    """The patches in force, oldest first."""
    return list(_active)


def original_of(value: Any) -> Any:
    """What `value` wraps, through all of opshim's wrappers. Anything else is its own original."""
    for patch in reversed(active()):
        if patch.value is value and patch.original is not None:
            value = patch.original
    return value


def record(stack: ExitStack, name: str, undo: Function | None = None, *args: Any) -> Patch:
    """List a change that the caller has made. Closing `stack` calls `undo(*args)`."""
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__") in (__name__, "opshim._torch.dispatcher"):
        frame = frame.f_back
    patch = Patch(name, frame.f_globals.get("__name__", ""), stack)
    if all(other.stack is not stack for other in active()):
        stack.callback(_take_back_wrappers)  # Once, when all of this stack's are off.
    _active.append(patch)
    _log.debug("%s patched %s", patch.source, name)
    stack.callback(_log.debug, "%s restored %s", patch.source, name)
    stack.callback(_active.remove, patch)
    if undo is not None:
        stack.callback(undo, *args)
    return patch


def insert(stack: ExitStack, name: str, entries: list[Any], entry: Any, index: int = 0) -> None:
    """Add an entry to someone else's list, such as `sys.meta_path`."""
    entries.insert(index, entry)
    record(stack, name, lambda: entries.remove(entry) if entry in entries else None)


def set_variable(stack: ExitStack, name: str, value: str | None) -> None:
    """Set an environment variable, or with None remove it."""

    def put(text: str | None) -> None:
        if text is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = text

    record(stack, f"${name}", put, os.environ.get(name))
    put(value)


def around(stack: ExitStack, owner: Any, name: str) -> Callable[[Function], Function]:
    """A decorator that puts `function(original, *args, **kwargs)` in the place of `owner.name`.

    In the place of a class, `function` makes the instances.
    """

    def install(function: Function) -> Function:
        replace(stack, owner, name, partial(function, getattr(owner, name)))
        return function

    return install


def replace(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set `owner.name`, which need not exist yet."""
    prefix = f"{owner.__module__}." if isinstance(owner, type) else ""
    path = f"{prefix}{getattr(owner, '__name__', type(owner).__name__)}.{name}"
    original: Any = getattr(owner, name, None)
    if original is not None and (stack is not PERMANENT or isinstance(value, partial)):
        switch = partial(wrappers.switch, stack)
        if isinstance(value, property):
            setter = value.fset and switch(value.fset, original.__set__)
            value = property(switch(value.__get__, original.__get__), setter)
        elif isroutine(value) or isinstance(value, partial):
            value = wrappers.like(original, switch(value, original), path)
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    patch = record(stack, path)
    patch.value, patch.original, patch.before = value, original, before
    stack.callback(_restore, patch, owner, name, len(sys.modules))


def _restore(patch: Patch, owner: Any, name: str, modules_before: int) -> None:
    value = patch.value
    if vars(owner).get(name) is not value:
        _log.debug("%s has been patched again, so it is left as it is", patch.name)
    elif patch.before is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, patch.before)
    for later in active():
        if later.name == patch.name and later.before is value:
            later.before, later.original = patch.before, patch.original
    # A class refers to itself, so its being alive does not show that anyone has taken it.
    may_be_held = len(sys.modules) != modules_before or not isinstance(value, type)
    if callable(value) and patch.original is not None and may_be_held:
        _removed.append((weakref.ref(value), patch.original))


def _take_back_wrappers() -> None:
    """Give the originals to whoever took a wrapper, as `from torch import empty` does."""
    pairs = []
    while _removed:  # Outer wrappers first: to drop one may free the wrapper that it encloses.
        reference, original = _removed.pop(0)
        if (wrapper := reference()) is not None:
            pairs.append((wrapper, original))
    if pairs and not sys.is_finalizing():
        references.rebind(pairs)
