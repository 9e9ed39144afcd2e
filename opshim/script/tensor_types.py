"""`torch.cuda.FloatTensor` and its kin, as constructors and as arguments."""

from collections.abc import Callable
from contextlib import ExitStack
from sys import _getframe
from typing import Any

import torch
from torch import Tensor

from opshim._base.patches import around, replace
from opshim.script.callers import Caller, caller_of
from opshim.script.redirect import Redirect

NAMES = (
    *("BoolTensor", "ByteTensor", "CharTensor", "ShortTensor", "IntTensor", "LongTensor"),
    *("BFloat16Tensor", "HalfTensor", "FloatTensor", "DoubleTensor"),
)


def install(stack: ExitStack, redirect: Redirect) -> None:
    dtypes: dict[Any, torch.dtype] = {}

    def tensor_type(name: str, dtype: torch.dtype) -> type:
        class Meta(type):
            def __call__(cls, *args: Any, device: Any = None) -> Tensor:
                if args and isinstance(args[0], Tensor):
                    return args[0].to(redirect.device, dtype)
                return getattr(torch, name)(*args).to(redirect.device)

            def __instancecheck__(cls, value: Any) -> bool:
                return (
                    caller_of(_getframe(1)) > Caller.TORCH
                    and isinstance(value, Tensor)
                    and (value.dtype, value.device.type) == (dtype, redirect.device.type)
                )

        return Meta(name, (), {"__module__": "torch.cuda", "dtype": dtype, "is_cuda": True})

    for name in NAMES:
        dtype = getattr(torch, name).dtype
        replace(stack, torch.cuda, name, tensor_type(name, dtype))
        dtypes[getattr(torch.cuda, name)] = dtypes[f"torch.cuda.{name}"] = dtype

    @around(stack, Tensor, "type")
    def cast(
        original: Callable[..., Any], self: Tensor, dtype: Any = None, *a: Any, **k: Any
    ) -> Any:
        if dtype in dtypes:
            return self.to(redirect.device, dtypes[dtype])
        return original(self, dtype, *a, **k)

    @around(stack, torch, "set_default_tensor_type")
    def set_default_tensor_type(original: Callable[..., Any], t: Any) -> None:
        if t in dtypes:
            torch.set_default_dtype(dtypes[t])
            torch.set_default_device(redirect.device)
        else:
            original(t)
