"""Which tensors a device cannot hold."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from opshim._torch.layouts import holds_sparse_tensors
from opshim.backends.faults import dtype_name
from opshim.backends.live import Backend
from opshim.routing.reproduction import reproduce
from opshim.routing.router import Router


class Limits:
    def __init__(self, router: Router) -> None:
        self._router = router
        backend = router.backend
        profile = backend.profile
        self._unsupported = _dtypes(profile.unsupported_dtypes if profile else ())
        self._as_float32 = _dtypes(profile.lowered_dtypes if profile else ())
        #: The dtypes that this adapter holds, and computes with in less precision.
        self.storage_only = _storage_only(backend)
        self.dtypes = self._unsupported - self.storage_only
        self.aborts: bool = profile is not None and profile.unsupported_aborts
        self.max_rank: int | None = profile.max_rank if profile else None
        self.sparse = not holds_sparse_tensors(backend.key)
        #: Whether it refuses some dense tensors.
        self.dense = bool(self.dtypes) or self.max_rank is not None
        self.exist = self.dense or self.sparse

    def objection(self, dtype: Any, rank: int = 0, layout: Any = None) -> str:
        """Why the device cannot hold such a tensor. Empty if it can."""
        if self.sparse and layout is not None and layout is not torch.strided:
            return "sparse tensors"
        if dtype in self.dtypes:
            refused = dtype_name(dtype)
        elif self.max_rank is not None and rank > self.max_rank:
            refused = f"more than {self.max_rank} dimensions"
        else:
            return ""
        # These limits are known faults, which the user may have switched off.
        return "" if self._router.options.faults is False else refused

    def is_unsupported(self, dtype: Any) -> bool:
        """Whether the backend's kernels cannot be trusted with it, on this adapter or another."""
        return dtype in self._unsupported

    def reproduction(self, objection: str) -> str:
        """A script that moves such a tensor: it is the gap, whichever op meets it."""
        dtype = getattr(torch, objection, None)
        rank = self.max_rank + 1 if self.max_rank and objection.endswith("dimensions") else 1
        made = torch.zeros([1] * rank, dtype=dtype, device="cpu")
        made = made.to_sparse() if objection == "sparse tensors" else made
        backend, move = self._router.backend, torch.ops.aten._to_copy.default
        return reproduce(move, [made], {"device": backend.device}, backend, "failed")

    def objection_to(self, tensor: Tensor) -> str:
        return self.objection(self.lowered(tensor.dtype), tensor.dim(), tensor.layout)

    def lowered(self, dtype: Any) -> Any:
        """The dtype that stands for `dtype` on the device. The report notes each that differs."""
        if dtype not in self._unsupported or self._router.options.faults is False:
            return dtype
        if dtype in self._as_float32:
            self._router.recorder.note(
                f"{dtype_name(dtype)} ran in float32 on the device, which cannot hold it. "
                "Such tensors take more memory there, and their dtype is float32."
            )
            return torch.float32
        downcasts = self._router.options.float64 == "downcast"
        if dtype in _LOWER and downcasts and torch.float64 in self._unsupported:
            self._router.recorder.note('float64="downcast" lowered float64 tensors to float32.')
            return _LOWER[dtype]
        return dtype


_LOWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def _dtypes(names: Iterable[str]) -> frozenset[torch.dtype]:
    return frozenset(getattr(torch, name) for name in names if hasattr(torch, name))


@cache
def _storage_only(backend: Backend) -> frozenset[torch.dtype]:
    """Ask the live adapter, as in `torch_directml.has_float64_support()`."""
    names = backend.profile.storage_only_dtypes if backend.profile else ()
    if not names or backend.emulated or backend.spec.problem():
        return frozenset()
    module = getattr(torch, backend.device_type, None)
    return _dtypes(name for name in names if getattr(module, f"has_{name}_support", bool)())
