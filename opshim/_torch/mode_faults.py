"""What torch gets wrong, on the CPU too, merely because a dispatch mode is active."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from opshim._base.patches import around
from opshim._torch.dispatcher import IMPLICIT, Kernel, Kernels
from opshim._torch.ops import overloads
from opshim._torch.schema import describe


def _matrix_rank(*args: Any, out: Tensor, **kwargs: Any) -> Tensor:
    """Under a mode torch's kernel rebinds `out` to a new tensor, and never writes the caller's."""
    rank = torch.ops.aten.linalg_matrix_rank(*args, **kwargs)
    if not torch.can_cast(rank.dtype, out.dtype):
        raise RuntimeError(f"torch.linalg.matrix_rank: cannot write a rank to a {out.dtype} tensor")
    # torchvulkan's resize_ drops a view's strides even when the size stays.
    return (out if out.shape == rank.shape else out.resize_(rank.shape)).copy_(rank)


def _ctc_loss(native: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Under a mode torch takes a path that cannot do with targets or lengths on the CPU."""
    lengths = args[2:4]
    are_integers = all(each.dtype in (torch.int32, torch.int64) for each in lengths)
    if are_integers and any(each.is_cpu for each in args[1:4]):
        lists = [each.flatten().tolist() for each in lengths]
        return torch.ops.aten.ctc_loss.IntList(*args[:2], *lists, *args[4:], **kwargs)
    return native(*args, **kwargs)


def correct_on(kernels: Kernels, key: str) -> None:
    """Correct what goes wrong only for the tensors of a backend."""
    kernels.intercept_above_autograd(torch.ops.aten.ctc_loss.Tensor, key, _ctc_loss)


def _return_out(original: Kernel, *args: Any, **kwargs: Any) -> Tensor:
    """Old releases write `out`, and hand back the input, if the call passes through Python."""
    result = original(*args, **kwargs)
    return result if kwargs.get("out") is None else kwargs["out"]


def correct(stack: ExitStack) -> None:
    kernels = Kernels(stack)
    for op in overloads("aten::linalg_matrix_rank"):
        if describe(op).outs:
            kernels.override(op.name(), IMPLICIT, _matrix_rank)
    if torch.__version__ < "2.11":
        for name in ("hfft2", "hfftn", "ihfft2", "ihfftn"):
            around(stack, torch.fft, name)(_return_out)
