"""`torch.compile` in a patch: opshim's compiler for the OpenCL device, and torch's for the CPU."""

import logging
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from types import CodeType

from torch import Tensor

from opshim import compiler
from opshim._torch import dynamo, eager
from opshim._torch.dispatcher import private_device_type
from opshim.backends import live
from opshim.compat.offload.tensors import OffloadedTensor
from opshim.routing import Router
from opshim.routing.failures import message_of

_log = logging.getLogger(__name__)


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
        _log.debug("%s could not be compiled", code.co_name, exc_info=error)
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
        if kind == compiler.DEVICE_TYPE and isinstance(tensor, OffloadedTensor):
            raise dynamo.Uncompilable("it uses a tensor that opshim keeps on the CPU")
        # Inductor's kernels for torch's own backends would pass by the trace unseen.
        is_other = kind not in ("cpu", "meta", compiler.DEVICE_TYPE)
        if is_other and (kind == private_device_type() or is_traced()):
            raise _OtherBackend(
                next((b.name for b in live.present() if b.device_type == kind), kind)
            )

    dynamo.fall_back_to_eager(stack, vet, tell)
    dynamo.skip_own_frames(stack)


def serve(stack: ExitStack, router: Router) -> None:
    """For one out-of-tree backend."""
    backend = router.backend
    if not dynamo.SUPPORTED:
        eager.run_compiled_code_eagerly(stack, cache(lambda: _warn_of_backend(backend.name)))
    elif backend.native_route == "opencl":
        compiler.routers.append(router)
        stack.callback(compiler.routers.remove, router)
        dynamo.replace_inductor(stack, compiler.is_for_the_device, compiler.backend)


def _warn_of_backend(name: str) -> None:
    warnings.warn(
        f"torch.compile cannot compile for {name}, so under opshim.patch() compiled "
        "code runs eagerly. The results are the same.",
        stacklevel=4,
    )
