"""Pointing whatever refers to one object at another."""

import gc
import logging
from types import CellType, FunctionType
from typing import Any

from opshim._base.errors import raise_if_signalled

_log = logging.getLogger(__name__)


def rebind(pairs: list[tuple[Any, Any]], depth: int = 3) -> None:
    """Replace each old object by its new one in namespaces, containers, closures and defaults.

    A running function's variables, and what C code holds, are out of reach.
    """
    swaps = {id(old): new for old, new in pairs}

    def swap(value: Any) -> Any:
        while id(value) in swaps:
            value = swaps[id(value)]
        return value

    olds = tuple(old for old, _ in pairs)
    ours = {id(olds), id(swaps), *map(id, pairs)}
    holders = [each for each in gc.get_referrers(*olds) if id(each) not in ours]
    # Python caches a class's attributes, so its dictionary must be written through the class.
    tables = [each for each in holders if type(each) is dict and "__doc__" in each]
    owners = [each for each in gc.get_referrers(*tables) if issubclass(type(each), type)]
    classes = {id(gc.get_referents(vars(each))[0]): each for each in owners}
    rebuilt = []
    for holder in holders:
        try:
            if type(holder) in (tuple, frozenset):
                rebuilt.append((holder, type(holder)(map(swap, holder))))
            elif type(holder) is staticmethod:
                rebuilt.append((holder, staticmethod(swap(holder.__func__))))
            else:
                _rebind_in(classes.get(id(holder), holder), swap)
        except Exception as error:
            raise_if_signalled(error)
            _log.debug("a %s keeps a removed wrapper", type(holder).__name__, exc_info=True)
    if rebuilt and depth:
        rebind(rebuilt, depth - 1)


def _rebind_in(holder: Any, swap: Any) -> None:
    kind = type(holder)
    if kind is CellType:
        holder.cell_contents = swap(holder.cell_contents)
    elif kind is FunctionType:
        holder.__defaults__ = swap(holder.__defaults__)
    elif kind is list:
        holder[:] = map(swap, holder)
    elif kind is set:
        held = [each for each in holder if swap(each) is not each]
        holder.difference_update(held)
        holder.update(map(swap, held))
    elif issubclass(kind, type):
        for name, value in list(vars(holder).items()):
            if swap(value) is not value:
                setattr(holder, name, swap(value))
    else:
        table = holder if issubclass(kind, dict) else getattr(holder, "__dict__", {})
        for key, value in list(table.items()):
            if swap(key) is not key:
                del table[key]
            if swap(key) is not key or swap(value) is not value:
                table[swap(key)] = swap(value)
