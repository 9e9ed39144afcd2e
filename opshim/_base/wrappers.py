"""Wrappers that pass for the function or class that they replace."""

import operator
import pkgutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from types import FunctionType, MethodDescriptorType, MethodType
from typing import Any


def switch(stack: ExitStack, now: Callable[..., Any], afterwards: Any) -> Callable[..., Any]:
    """A callable that is `now` until `stack` is closed. It costs no Python frame and no test."""
    call: Any = partial(now)
    stack.callback(call.__setstate__, (afterwards, (), None, None))
    return call


def like(original: Any, call: Callable[..., Any], path: str) -> Any:
    """An object that is like `original`, except that calling it calls `call`.

    `path` is its dotted name, by which pickle finds it.
    """
    if isinstance(original, type):
        return _class_like(original, call)
    if isinstance(original, FunctionType):
        return wraps(original)(lambda *args, **kwargs: call(*args, **kwargs))
    kind = _Method if isinstance(original, MethodDescriptorType) else _Builtin
    return kind(original, call, path)


class _Builtin:
    """Unlike a Python function, it takes no `self` as a class's attribute, and it equals the
    original. `__torch_function__` is given the original, and looks it up in tables of functions.
    """

    __call__ = property(operator.attrgetter("_call"))
    __class__ = property(lambda self: self.__wrapped__.__class__)  # type: ignore[assignment]

    def __init__(self, original: Any, call: Callable[..., Any], path: str) -> None:
        self.__wrapped__, self._call, self._path = original, call, path
        self.__doc__, self.__module__ = original.__doc__, getattr(original, "__module__", "")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ == other

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._path,)


class _Method(_Builtin):
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)


def _class_like(original: type, construct: Callable[..., Any]) -> type:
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
