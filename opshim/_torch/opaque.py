"""Where an opaque tensor lies in its memory, which torch cannot say: it has no storage."""

import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

_data: Any = vars(torch._C.TensorBase)["data"]


class Allocation:
    """One allocation on the device, shared by all its views."""

    __slots__ = ("has_offset_views", "root")

    def __init__(self, tensor: Tensor) -> None:
        # A shallow copy. The tensor itself could hold its views through its autograd graph.
        with torch._C.DisableTorchFunction():
            self.root: Tensor = _data.__get__(tensor)
        self.has_offset_views = False


class Location(NamedTuple):
    allocation: Allocation
    offset: int
    is_view: bool


_locations: dict[int, tuple[Location, int, Any]] = {}
forget_locations = _locations.clear


def location_of(tensor: Tensor) -> Location | None:
    found = _locations.get(id(tensor))
    # `swap_tensors` gives a Python object another C++ tensor.
    return found[0] if found is not None and found[1] == tensor._cdata else None


def locate(tensor: Tensor) -> Location:
    """The tensor's location. One that was never seen to be a view counts as an allocation."""
    location = location_of(tensor)
    if location is None:
        location = Location(Allocation(tensor), 0, is_view=False)
        set_location(tensor, location)
    return location


def set_location(tensor: Tensor, location: Location | None) -> None:
    key = id(tensor)
    if location is None:
        _locations.pop(key, None)
    else:
        # Not an attribute of the tensor, which pickle would save. The callback runs no
        # bytecode, because Python would swallow a Ctrl-C that landed there.
        reference = weakref.ref(tensor, partial(_locations.pop, key))
        _locations[key] = location, tensor._cdata, reference


def point_at(tensor: Tensor, source: Tensor) -> Tensor:
    """Give a tensor the memory and geometry of another, and keep its place in autograd."""
    with torch._C.DisableTorchFunction():
        _data.__set__(tensor, source)
    set_location(tensor, location_of(source))
    return tensor
