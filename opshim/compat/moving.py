"""Moving a model without making new parameters.

Torch moves a parameter in place only between its own devices. To or from any other it makes a new
one, which unties shared weights, drops hooks, and leaves an optimizer training the old copies.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from opshim._torch import identity
from opshim.compat.offload.tensors import OffloadedTensor, mark, unmark


def install(stack: ExitStack, device_type: str) -> None:
    def take_over(tensor: Tensor, value: Any) -> bool:
        """Do `tensor.data = value` if it goes to, from or beside the device."""
        if not (identity.has_own_data(value) and identity.has_own_data(tensor)):
            return False
        homes = [getattr(type(each), "home", None) for each in (tensor, value)]
        if homes == [None, None] and tensor.is_cpu == value.is_cpu:
            return False
        with identity.without_subclasses():
            places = homes[0] or tensor.device, homes[1] or value.device
            if device_type not in (places[0].type, places[1].type) or not tensor.is_leaf:
                return False
            if tensor.is_meta or value.is_meta:
                return False
            identity.assign(tensor, value)
        unmark(tensor)
        if homes[1] is not None:
            mark(tensor, homes[1])
        return True

    def convert(conversion: identity.Conversion, tensor: Tensor) -> Tensor:
        """A parameter after the conversion: the same object, if the device is involved."""
        converted = conversion(tensor)
        if converted is tensor:
            return converted
        if torch.__future__.get_overwrite_module_params_on_conversion():
            return converted
        with identity.without_subclasses():
            grad = tensor.grad
            if grad is not None and isinstance(tensor, OffloadedTensor):
                mark(grad, tensor.home)
        if not take_over(tensor, converted):
            return converted
        if grad is not None:
            moved = conversion(grad)
            with identity.without_subclasses():
                tensor.grad = grad if take_over(grad, moved) else moved
        # Swapping, if the user has switched it on, needs a second tensor.
        return (
            tensor.detach() if torch.__future__.get_swap_module_params_on_conversion() else tensor
        )

    identity.wrap_conversions(stack, convert)
    identity.wrap_data_setter(stack, take_over)
