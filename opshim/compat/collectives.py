"""torch.distributed on devices that have no collectives: gloo, with the data staged on the host."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor

from opshim._base.patches import around
from opshim._torch.arguments import has_storage, tensors_in
from opshim._torch.dispatcher import Kernel, Kernels, has_fallback, has_kernel
from opshim._torch.modes import without_modes, without_torch_function
from opshim._torch.ops import Op
from opshim.backends.registry import spec_of
from opshim.impls.host import transfer
from opshim.impls.host.call import HostCall
from opshim.routing import Gap, Router

_GAP = Gap("missing", "the device has no collectives, so gloo carries a copy on the host")


def path_for_rank(path: str | os.PathLike[str]) -> str:
    """`report.json` as `report.rank1.json` in one of several processes that torchrun started."""
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "1")
    if not rank.isdecimal() or ranks == "1":
        return os.fspath(path)
    whole = PurePath(path)
    return str(whole.with_name(f"{whole.stem}.rank{rank}{whole.suffix}"))


def install(stack: ExitStack, router: Router) -> None:
    """Serve the collectives of the router's backend until `stack` is closed."""
    backend = router.backend
    if not torch.distributed.is_available() or spec_of(backend.device_type).served_by_gloo:
        return
    from opshim._torch.collectives import collectives

    kernels = Kernels(stack)
    autograd = "Autograd" + backend.key
    for op in collectives():
        if not has_fallback(autograd) and not has_kernel(op.name(), autograd):
            kernels.register(op.name(), autograd, torch.library.fallthrough_kernel)  # Torch 2.4
        if has_kernel(op.name(), backend.key) and op.name() not in backend.filled:
            kernels.intercept(op, backend.key, partial(_serve, router, op))
        else:
            kernels.override(op.name(), backend.key, partial(_serve_alone, router, op))

    @around(stack, torch.nn.parallel.DistributedDataParallel, "__init__")
    def replicate(original: Any, replica: Any, *args: Any, **kwargs: Any) -> None:
        original(replica, *args, **kwargs)
        weight = next(replica.parameters())
        # Torch's own reducer reads the gradients' storage, which DirectML's do not have, and
        # lists unused parameters in pinned memory, which few of these backends have.
        needs_pinning = replica.find_unused_parameters or replica.static_graph
        if weight.device.type == backend.device_type and (needs_pinning or not has_storage(weight)):
            from opshim._torch.reducer import replace_reducer

            replace_reducer(replica, partial(_average_gradients, router, replica.process_group))


def _average_gradients(router: Router, group: Any, parameters: list[Tensor]) -> None:
    """Give each parameter the mean of its gradients, unless it has none on any rank."""
    op = torch.ops.c10d.allreduce_.default
    for dtype in dict.fromkeys(parameter.dtype for parameter in parameters):
        alike = [parameter for parameter in parameters if parameter.dtype == dtype]
        with _reported(router, op, alike):
            sizes = [parameter.numel() for parameter in alike]
            flat = torch.zeros(sum(sizes) + len(alike), dtype=dtype, device="cpu")
            *hosts, used = flat.split([*sizes, len(alike)])
            for number, (parameter, host) in enumerate(zip(alike, hosts, strict=True)):
                if parameter.grad is not None:
                    host.copy_(transfer.to_host(parameter.grad).flatten())
                    used[number] = 1
            torch.distributed.all_reduce(flat.div_(group.size()), group=group)
            for parameter, host, is_used in zip(alike, hosts, used.tolist(), strict=True):
                if is_used:
                    if parameter.grad is None:
                        parameter.grad = torch.empty_like(parameter)
                    transfer.write_back(parameter.grad, host.view(parameter.shape))


@contextmanager
def _reported(router: Router, op: Op, tensors: Any, later: int = 0) -> Iterator[None]:
    """Count the block as a call of `op`, with its copies and `later` bytes that are yet to move."""
    if "cpu" not in router.options.routes:
        raise router.refuse(op, (tensors,), {}, _GAP, {})
    start, before = time.perf_counter(), transfer.meter.bytes
    with without_modes(), without_torch_function(), torch.no_grad():
        yield
    copied = transfer.meter.bytes - before + later
    router.record(op, (tensors,), {}, _GAP, "cpu", time.perf_counter() - start, copied)


def _serve(router: Router, op: Op, native: Kernel, args: tuple[Any, ...], kwargs: Any) -> Any:
    from opshim._torch.collectives import has_own_backend

    if has_own_backend(args, router.backend.device_type):
        return native(*args, **kwargs)
    return _serve_alone(router, op, *args, **kwargs)


def _serve_alone(router: Router, op: Op, /, *args: Any, **kwargs: Any) -> Any:
    later = sum(tensor.nbytes for tensor in args[0]) if _is_receive(op) else 0
    with _reported(router, op, args[0], later):
        return _staged(op, args, kwargs)


def _is_receive(op: Op) -> bool:
    return op.name().startswith("c10d::recv")


def _staged(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a collective on host copies. Each writes its first argument, which no schema marks."""
    from opshim._torch.collectives import finished_work, work_then

    targets, *rest = args
    is_barrier = op.name() == "c10d::barrier"
    has_own_input = isinstance(rest[0], (Tensor, list))
    is_read = not (has_own_input or is_barrier or _is_receive(op))
    written = tensors_in([targets])
    read = set(map(id, tensors_in(args if is_read else rest)))

    def fetch(tensor: Tensor) -> Tensor:
        if id(tensor) in read:
            return transfer.to_host(tensor).contiguous()
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")

    call = HostCall(args, kwargs, fetch)
    result = call.run(op)
    if is_barrier or op.name() == "c10d::send":
        return result

    def write_back() -> None:
        with without_modes(), without_torch_function(), torch.no_grad():
            call.write_back(written, transfer.write_back)

    has_tensors = isinstance(result, tuple)
    work = torch.distributed.Work.unbox(result[-1] if has_tensors else result)
    # A rank may post a receive before the send that its peer is waiting for.
    if _is_receive(op):
        return work_then(work, write_back)
    if work is not None:
        work.wait()
    write_back()
    done = finished_work(written)
    return (targets, done) if has_tensors else done
