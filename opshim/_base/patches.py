"""Replacing an attribute, a function or a class until a stack is closed."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_ABSENT = object()


def replace(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    if before is _ABSENT:
        stack.callback(delattr, owner, name)
    else:
        stack.callback(setattr, owner, name, before)


def around(
    stack: ExitStack, owner: Any, name: str
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that puts `function(original, *args, **kwargs)` in the place of `owner.name`."""

    def install(function: Callable[..., Any]) -> Callable[..., Any]:
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        replace(stack, owner, name, replacement)
        return function

    return install


def class_like(original: type, construct: Callable[..., Any]) -> type:
    """A class that calls `construct` to make an instance, and is like `original` otherwise."""

    class Meta(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            make = construct if cls is twin else super().__call__
            return make(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, original) if cls is twin else super().__instancecheck__(value)

    # Pickle looks a class up by its module, and the twin stands in `torch`, not in `torch._C`.
    members = {"__module__": original.__module__.removesuffix("._C")}
    try:
        twin = Meta(original.__name__, (original,), members)
    except TypeError:  # A C type that cannot be subclassed.
        twin = Meta(original.__name__, (), members)
    return twin
