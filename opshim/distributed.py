"""torch.distributed on devices that have no collectives: gloo, with the data staged on the host."""

import os
import time
from contextlib import ExitStack
from functools import cache, partial
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor

from opshim._torch.arguments import map_tensors, tensors_in
from opshim._torch.dispatcher import Kernel, Kernels, has_kernel
from opshim._torch.modes import without_modes, without_torch_function
from opshim._torch.ops import Op
from opshim.impls import transfer
from opshim.replacing import around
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
    if not torch.distributed.is_available() or backend.device_type == "cuda":
        return  # Gloo serves CUDA by itself.
    from opshim._torch.collectives import collectives

    kernels = Kernels()
    stack.callback(kernels.remove)
    for op in collectives():
        if has_kernel(op.name(), backend.key) and op.name() not in backend.filled:
            kernels.intercept(op, backend.key, partial(_serve, router, op))
        else:
            kernels.override(op.name(), backend.key, partial(_serve_alone, router, op))

    do_without_pinning = cache(partial(_pretend_to_pin, kernels))

    @around(stack, torch.nn.parallel.DistributedDataParallel, "__init__")
    def replicate(original: Any, replica: Any, *args: Any, **kwargs: Any) -> None:
        original(replica, *args, **kwargs)
        # Its C++ half sends the list of used parameters through pinned memory, which few of these
        # backends have. The guard slows each CPU allocation, so only such a model gets it.
        if replica.find_unused_parameters or replica.static_graph:
            do_without_pinning()


def _pretend_to_pin(kernels: Kernels) -> None:
    """Give plain memory for pinned, and call the newest such block pinned, as torch checks that."""
    newest = None

    def allocate(native: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        nonlocal newest
        made = native(*args, **{**kwargs, "pin_memory": False})
        if kwargs.get("pin_memory"):
            newest = made
        return made

    def is_pinned(native: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return args[0] is newest or native(*args, **kwargs)

    aten = torch.ops.aten
    kernels.intercept(aten.empty.memory_format, "CPU", allocate)
    kernels.intercept(aten.empty_strided.default, "CPU", allocate)
    kernels.intercept(aten.is_pinned.default, "CPU", is_pinned)


def _serve(router: Router, op: Op, native: Kernel, args: tuple[Any, ...], kwargs: Any) -> Any:
    from opshim._torch.collectives import has_own_backend

    if has_own_backend(args, router.backend.device_type):
        return native(*args, **kwargs)
    return _serve_alone(router, op, *args, **kwargs)


def _serve_alone(router: Router, op: Op, /, *args: Any, **kwargs: Any) -> Any:
    if "cpu" not in router.options.routes:
        raise router.refuse(op, args, kwargs, _GAP, {})
    start, before = time.perf_counter(), transfer.meter.bytes
    with without_modes(), without_torch_function(), torch.no_grad():
        result = _staged(op, args, kwargs)
    copied = transfer.meter.bytes - before
    if _is_receive(op):  # Its copy is made later, by `wait()`.
        copied += sum(tensor.nbytes for tensor in args[0])
    router.record(op, args[:1], {}, _GAP, "cpu", time.perf_counter() - start, copied)
    return result


def _is_receive(op: Op) -> bool:
    return op.name().startswith("c10d::recv")


def _staged(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a collective on host copies. Each one's first argument is what it writes to."""
    from opshim._torch.collectives import finished_work, unboxed, work_then

    targets, *rest = args
    is_barrier = op.name() == "c10d::barrier"
    has_own_input = isinstance(rest[0], (Tensor, list))
    is_read = not (has_own_input or is_barrier or _is_receive(op))
    hosts = map_tensors(_copy_on_host if is_read else _blank_on_host, targets)
    result = op(hosts, *map_tensors(_copy_on_host, rest), **kwargs)
    if is_barrier or op.name() == "c10d::send":
        return result

    def write_back() -> None:
        with without_modes(), without_torch_function(), torch.no_grad():
            for target, host in zip(tensors_in([targets]), tensors_in([hosts]), strict=True):
                transfer.write_back(target, host)

    has_tensors = isinstance(result, tuple)
    work = unboxed(result[-1] if has_tensors else result)
    # A rank may post a receive before the send that its peer is waiting for.
    if _is_receive(op):
        return work_then(work, write_back)
    if work is not None:
        work.wait()
    write_back()
    done = finished_work(tensors_in([targets]))
    return (targets, done) if has_tensors else done


def _copy_on_host(tensor: Tensor) -> Tensor:
    return transfer.to_host(tensor).contiguous()


def _blank_on_host(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
