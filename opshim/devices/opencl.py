"""The embedded OpenCL device: tensors in OpenCL buffers, and opshim's kernels as its own."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opshim._base.errors import Declined, DeviceError, InputError
from opshim._base.package import __version__
from opshim._base.patches import PERMANENT
from opshim._torch import dynamo, dynamo_faults, profiler
from opshim._torch.arguments import written_tensors
from opshim._torch.dispatcher import Kernel, Kernels
from opshim._torch.ops import Op, watch_new_ops
from opshim._torch.printing import format_on_host
from opshim._torch.python_device import restrided, storage_at, tensor_over
from opshim._torch.raw_tensors import tensor_maker
from opshim._torch.strides import span_of
from opshim._torch.watching import counts_itself, watching
from opshim.backends import live
from opshim.devices import skeleton, views
from opshim.impls.opencl.kernels import composed, table, transfers
from opshim.impls.opencl.kernels._saved import Saved, before_writing
from opshim.impls.opencl.kernels.libraries import newly_defined
from opshim.impls.opencl.runtime import context, platforms, registry, timing
from opshim.impls.opencl.runtime.builders import builders
from opshim.impls.opencl.runtime.dtypes import C_TYPES
from opshim.impls.opencl.runtime.memory import block_of
from opshim.impls.opencl.runtime.pool import Block
from opshim.impls.opencl.runtime.replay import Replayed, replayed

DEVICE_TYPE = "opencl"
_KEY = "PrivateUse1"

_kernels = Kernels()
#: Serves a declined call, given its op, arguments, keywords and the reason.
Fallback = Callable[[Op, tuple[Any, ...], dict[str, Any], str], Any]
_fallbacks: list[Fallback] = []


class EmbeddedSpace:
    """Tensors whose storages hold pooled buffers."""

    tensor: Callable[..., Tensor]

    def __init__(self) -> None:
        self.device = torch.device("cpu")  # until the slot is claimed
        self.tensor = tensor_over

    def storage(self, block: Block) -> Any:
        storage: Any = storage_at(block.pointer, self.device, block.nbytes)
        storage.block = block
        return storage

    def maker(
        self, nbytes: int, layout: tuple[Any, ...], sibling: tuple[Any, ...] | None = None
    ) -> Callable[[Any], Tensor] | None:
        """A quicker way to a tensor of this layout, if there is one.

        It takes a new block of `nbytes`, or else a tensor of the layout `sibling` on that block.
        """
        dtype, offset, shape, strides = layout
        if sibling is not None:
            shift = offset - sibling[1]
            return (lambda t: restrided(t, shape, strides, shift)) if dtype is sibling[0] else None
        fills_block = not offset and nbytes == span_of(shape, strides) * dtype.itemsize
        return tensor_maker(dtype, shape, strides) if fills_block else None

    def block_of(self, tensor: Tensor) -> Block | None:
        storage: Any = tensor.untyped_storage()
        try:
            return storage.block
        except AttributeError:
            # Torch's C++ makes a second storage from the bare address, to pickle the first.
            buffer = context.current().pool.at(storage.data_ptr())
            return buffer and Block.over(buffer, storage.nbytes())


class _Memory:
    def allocate(self, nbytes: int) -> Block:
        return context.current().allocate(nbytes)

    def copy(self, target: Tensor, source: Tensor) -> None:
        if Saved.is_in_use:
            before_writing([target])
        if target.device != source.device and not (target.is_cpu or source.is_cpu):
            target.copy_(source.cpu())  # to or from another accelerator
            return
        try:
            return transfers.copy(target, source)
        except Declined as declined:
            reason = str(declined)
        _decline(torch.ops.aten.copy_.default, (target, source), {}, reason)


class OpenCLModule(skeleton.DeviceModule):
    """`torch.opencl`. Its functions are named as those of `torch.cuda`."""

    def synchronize(self, device: Any = None) -> None:
        context.current().finish()
        builders.wait()  # Or whoever times the next steps would time their stand-ins.

    def empty_cache(self) -> None:
        context.current().submit()  # The backlog holds buffers.
        context.current().pool.empty()

    def get_device_name(self, device: Any = None) -> str:
        return context.current().limits.name

    def memory_allocated(self, device: Any = None) -> int:
        return context.current().pool.allocated

    def max_memory_allocated(self, device: Any = None) -> int:
        return context.current().pool.peak_allocated

    def memory_reserved(self, device: Any = None) -> int:
        return context.current().pool.reserved

    def max_memory_reserved(self, device: Any = None) -> int:
        return context.current().pool.peak_reserved

    def reset_peak_memory_stats(self, device: Any = None) -> None:
        context.current().pool.reset_peaks()

    def allocation_counts(self) -> tuple[int, int]:
        """How many buffers are in use, and how many have been handed out in all."""
        pool = context.current().pool
        return pool.in_use(), pool.allocations

    def reset_accumulated_memory_stats(self, device: Any = None) -> None:
        pool = context.current().pool
        pool.allocations = pool.in_use()

    def mem_get_info(self, device: Any = None) -> tuple[int, int]:
        """OpenCL does not tell what other processes hold, so that counts as free."""
        runtime = context.current()
        return runtime.limits.memory_bytes - runtime.pool.reserved, runtime.limits.memory_bytes

    def set_per_process_memory_fraction(self, fraction: float, device: Any = None) -> None:
        if not 0 <= fraction <= 1:
            raise InputError(f"a fraction of the memory lies between 0 and 1, not at {fraction}")
        runtime = context.current()
        runtime.pool.limit = int(fraction * runtime.limits.memory_bytes)

    def get_per_process_memory_fraction(self, device: Any = None) -> float:
        runtime = context.current()
        return runtime.pool.limit / runtime.limits.memory_bytes

    def compute_units(self) -> int:
        return context.current().limits.compute_units

    def supported_dtypes(self) -> set[torch.dtype]:
        return {d for d in C_TYPES if d is not torch.float64 or context.current().limits.fp64}


def open_device(index: int | None = None) -> torch.device:
    """Make an OpenCL device this process's torch device. Torch always calls it `opencl:0`."""
    opened = context.embedded()
    if opened is not None:
        if index and platforms.choose(index) != opened.device:
            raise DeviceError(
                f"cannot open opencl:{index}: this process already uses {opened.limits.name}, "
                "and has room for one OpenCL device. Use a new process"
            )
        return opened.space.device
    skeleton.check_slot(DEVICE_TYPE)
    space = EmbeddedSpace()
    opened = context.Runtime(platforms.choose(index), space)
    tensors = skeleton.claim(DEVICE_TYPE, _Memory, OpenCLModule(f"torch.{DEVICE_TYPE}"))
    space.device = tensors.device
    context.embed(opened)
    format_on_host(DEVICE_TYPE)
    kernels = tensors.kernels() | {op.name(): _native(op, run) for op, run in table().items()}
    for op in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
        kernels[op.name()] = _native(op, replayed(kernels[op.name()]))
    kernels |= views.kernels() | composed.kernels()
    kernels["aten::_local_scalar_dense"] = partial(_item, tensors.item)
    for name, kernel in kernels.items():
        _kernels.register(name, _KEY, kernel)
    for op, function in registry.COMPOSITES.items():
        for key in (_KEY, f"Autograd{_KEY}"):
            _kernels.register(op.name(), key, function)
    dynamo.skip_own_frames(PERMANENT)
    dynamo_faults.keep_ops_whole(PERMANENT, DEVICE_TYPE)
    dynamo.name_backend(PERMANENT, "opshim", "opshim.compiler:backend")
    _install_libraries()
    PERMANENT.enter_context(watch_new_ops(lambda op: _install_libraries()))
    live.announce(
        live.Backend(
            DEVICE_TYPE,
            DEVICE_TYPE,
            _KEY,
            __version__,
            native_route="opencl",
            name_device=lambda: opened.limits.name,
        )
    )
    return space.device


def install(stack: ExitStack, fallback: Fallback) -> None:
    """Hand the calls that a kernel declines to `fallback`, until `stack` closes.

    For as long, `torch.profiler` shows the kernels' time.
    """
    _fallbacks.append(fallback)
    stack.callback(_fallbacks.pop)
    profiler.add_device(stack, DEVICE_TYPE, lambda mark: timing.timed(context.current(), mark))


def _install_libraries() -> None:
    """All of a library's kernels at once, since its backward ops may be called only from C++."""
    for op, run in newly_defined().items():
        table()[op] = run
        _kernels.override(op.name(), _KEY, _native(op, run))


def _item(in_general: Kernel, tensor: Tensor) -> Any:
    """Reads the element's bytes, with no view to make and no layouts to compare."""
    if not tensor.numel() or tensor.is_conj() or tensor.is_neg():
        return in_general(tensor)
    host = torch.empty((), dtype=tensor.dtype, device="cpu")
    context.current().read(block_of(tensor), int(tensor.storage_offset()) * host.nbytes, host)
    return host.item()


def _native(op: Op, function: Kernel) -> Kernel:
    """The dispatcher's kernel. It reports to a tracer itself, so that none needs a mode."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Declined as declined:
            reason = str(declined)
        return _decline(op, args, kwargs, reason)

    name = op.name()
    run: Kernel = checked
    if isinstance(function, Replayed):  # It can do the same without that call.
        run = function.or_else(partial(_decline, op)).run

    def kernel(*args: Any, **kwargs: Any) -> Any:
        traces = watching.traces
        return run(*args, **kwargs) if traces is None else traces[name](run, args, kwargs)

    def writing(*args: Any, **kwargs: Any) -> Any:
        if Saved.is_in_use:
            before_writing(written_tensors(op, args, kwargs))
        return kernel(*args, **kwargs)

    return counts_itself(writing if op._schema.is_mutable else kernel)


def _decline(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> Any:
    context.no_replay()
    if not _fallbacks:
        raise NotImplementedError(
            f"{op.name()} cannot run on the OpenCL device: {reason}. "
            "Under opshim.patch() another route serves it"
        )
    return _fallbacks[-1](op, args, kwargs, reason)
