"""`torch.compile` in a patch: what cannot be compiled runs eagerly, and says why."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from types import CodeType

from torch import Tensor

from opshim._base.errors import raise_if_signalled
from opshim._torch import dynamo, eager
from opshim._torch.dispatcher import private_device_type
from opshim.backends import live
from opshim.compat.offload.tensors import OffloadedTensor
from opshim.devices.opencl import DEVICE_TYPE
from opshim.routing.failures import message_of


class _OtherBackend(dynamo.Uncompilable):
    """Its argument is the backend's name."""


def install(stack: ExitStack, is_traced: Callable[[], bool]) -> None:
    """For the CPU and all backends at once."""
    if not dynamo.SUPPORTED:
        return

    warn = cache(_warn_of_backend)

    def tell(code: CodeType, error: BaseException) -> None:
        if isinstance(error, _OtherBackend):
            return warn(*error.args)
        why = message_of(error).strip().partition("\n")[0]
        warnings.warn_explicit(
            f"torch.compile failed on {code.co_name}, so it runs eagerly: "
            f"{type(error).__name__}: {why}",
            UserWarning,
            code.co_filename,
            code.co_firstlineno,
        )

    def vet(tensor: Tensor) -> None:
        kind = tensor.device.type
        if kind == DEVICE_TYPE and isinstance(tensor, OffloadedTensor):
            raise dynamo.Uncompilable("it uses a tensor that opshim keeps on the CPU")
        # Inductor's kernels for torch's own backends would pass by the trace unseen.
        is_other = kind not in ("cpu", "meta", DEVICE_TYPE)
        if is_other and (kind == private_device_type() or is_traced()):
            raise _OtherBackend(
                next((b.name for b in live.present() if b.device_type == kind), kind)
            )

    dynamo.fall_back_to_eager(stack, vet, raise_if_signalled, tell)
    dynamo.skip_own_frames(stack)


def switch_off_on_old_torch(stack: ExitStack, backend: live.Backend) -> None:
    """There a frame cannot be told by its tensors, so all compiled code runs eagerly."""
    if not dynamo.SUPPORTED:
        eager.run_compiled_code_eagerly(stack, cache(lambda: _warn_of_backend(backend.name)))


def _warn_of_backend(name: str) -> None:
    warnings.warn(
        f"torch.compile cannot compile for {name}, so under opshim.patch() compiled "
        "code runs eagerly. The results are the same.",
        stacklevel=4,
    )
