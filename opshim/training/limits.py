"""Which tensors a device cannot hold."""

from typing import Any

import torch
from torch import Tensor

from opshim._torch.layouts import holds_sparse_tensors
from opshim.backends.faults import dtype_name


class Limits:
    def __init__(self, router: Any) -> None:
        self._router = router
        backend = router.backend
        profile = backend.profile
        names = profile.unsupported_dtypes if profile else ()
        self.dtypes = frozenset(getattr(torch, name) for name in names if hasattr(torch, name))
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

    def example(self, objection: str) -> Tensor:
        """A small CPU tensor that meets this objection."""
        dtype = getattr(torch, objection, None)
        rank = self.max_rank + 1 if self.max_rank and objection.endswith("dimensions") else 1
        made = torch.zeros([1] * rank, dtype=dtype, device="cpu")
        return made.to_sparse() if objection == "sparse tensors" else made

    def objection_to(self, tensor: Tensor) -> str:
        return self.objection(self.lowered(tensor.dtype), tensor.dim(), tensor.layout)

    def lowered(self, dtype: Any) -> Any:
        """The dtype that stands for `dtype` on the device, under `float64="downcast"`."""
        if (
            dtype in _LOWER
            and self._router.options.float64 == "downcast"
            and self.objection(torch.float64)
        ):
            self._router.recorder.note('float64="downcast" lowered float64 tensors to float32.')
            return _LOWER[dtype]
        return dtype


_LOWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}
