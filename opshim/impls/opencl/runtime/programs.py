"""Programs specialised by `#define`, and launches that take torch tensors as arguments."""

from __future__ import annotations

import functools
import struct
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opshim._base.errors import Declined
from opshim.impls.opencl.runtime import compiler
from opshim.impls.opencl.runtime.context import Runtime, current, state
from opshim.impls.opencl.runtime.dtypes import macros, scalar
from opshim.impls.opencl.runtime.memory import MAX_RANK, block_of, to_device
from opshim.impls.opencl.runtime.pool import Block
from opshim.impls.opencl.runtime.recording import Launch, Varying

_PACKAGE = Path(__file__).parents[1]
_INT = struct.Struct("i")
_DIMS = struct.Struct(f"{MAX_RANK}i")


class IndexErrors(NamedTuple):
    source: str


class Whole(NamedTuple):
    """The argument for a plain `__global` pointer: the start of the tensor's buffer, or null."""

    tensor: Tensor | None


def index_errors(source: str) -> IndexErrors:
    """The argument for a kernel's ERRORS parameter. `source` starts the error's message."""
    return IndexErrors(source)


def program(*files: str, **defines: Any) -> Program:
    """The program in these files, named from impls/opencl/, with these macros."""
    return source_program(read_sources(*files), **defines)


def source_program(source: str, **defines: Any) -> Program:
    runtime = current()
    key = (source, *defines.items())
    found = runtime.programs.get(key)
    if found is None:
        try:
            found = Program(runtime, _assemble(runtime, source, defines))
        except compiler.BuildError as error:
            found = str(error)  # remembered, since a failed build is as slow as a good one
        runtime.programs[key] = found
    if isinstance(found, str):
        raise compiler.BuildError(found)
    return found


@functools.cache
def read_sources(*names: str) -> str:
    return "\n".join((_PACKAGE / name).read_text(encoding="utf-8") for name in names)


@functools.cache
def fill_in(name: str, /, **values: object) -> str:
    """The file, with these values in the places that it marks as `$name`."""
    return Template(read_sources(name)).substitute(values)


def _assemble(runtime: Runtime, source: str, defines: dict[str, Any]) -> str:
    parts = [read_sources("runtime/prelude.cl")]
    for name, value in defines.items():
        if value is torch.float64 and not runtime.limits.fp64:
            raise Declined("the OpenCL device has no float64")
        if isinstance(value, torch.dtype):
            parts.append(macros(name, value))
        else:
            parts.append(f"#define {name} {int(value) if isinstance(value, bool) else value}\n")
    parts.append("#line 1\n" + source)
    return "".join(parts)


class Program:
    def __init__(self, runtime: Runtime, source: str) -> None:
        self._runtime = runtime
        self._program = compiler.build(runtime, source)
        self._kernels: dict[str, Any] = {}

    def kernel(self, name: str) -> Any:
        """The pyopencl kernel object, which all launches share."""
        if name not in self._kernels:
            import pyopencl as cl

            self._kernels[name] = cl.Kernel(self._program, name)
        return self._kernels[name]

    def each(self, name: str, count: int, *args: Any) -> None:
        """Runs at least `count` work-items."""
        group = self._runtime.limits.group
        self.launch(name, -(-count // group), group, *args)

    def launch(self, name: str, groups: int, items: int, *args: Any) -> None:
        """Runs `groups` work-groups of `items` work-items."""
        if not groups:
            return
        runtime = self._runtime
        size, local = (groups * items,), (items,)
        values, objects, blocks, varying, checks = _pack(runtime, args)
        buffers = [part for index, block in blocks for part in (index, block.memory)]
        kernel = self.kernel(name)
        try:
            runtime.enqueue(kernel, size, local, values, (*objects, *buffers))
        except Exception as error:
            _raise_refusal(name, error)
            raise
        runtime.may_have_failed |= checks
        if state.recording is not None:
            serials = tuple((index, block.serial) for index, block in blocks)
            state.recording.checks_indices |= checks
            launch = Launch(kernel, size, local, values, objects, serials, tuple(varying))
            state.recording.launches.append(launch)


def _raise_refusal(name: str, error: Exception) -> None:
    """Declines a launch that asks for more work-items or registers than the device has."""
    import pyopencl as cl

    codes = cl.status_code
    refusals = (codes.INVALID_WORK_GROUP_SIZE, codes.INVALID_WORK_ITEM_SIZE, codes.OUT_OF_RESOURCES)
    if isinstance(error, cl.Error) and error.code in refusals:
        raise Declined(f"the device cannot run the OpenCL kernel {name}: {error}") from error
    error.args = (*error.args, f"in the OpenCL kernel {name}")


def _pack(runtime: Runtime, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A launch's arguments by kind, each after its index, and whether it checks indices."""
    varying: list[tuple[int, Varying]] = []
    values: list[Any] = []
    objects: list[Any] = []
    blocks: list[tuple[int, Block]] = []
    checks = False
    index = 0
    try:
        for arg in args:
            if isinstance(arg, Tensor) and arg.numel():
                if arg.is_cpu and not arg.dim():
                    arg = to_device(arg)
                blocks.append((index, block_of(arg)))
                index += 1
                values += (index, _INT.pack(arg.storage_offset()))
            elif arg is None or isinstance(arg, Tensor):
                objects += (index, None)
                index += 1
                values += (index, _INT.pack(0))
            elif isinstance(arg, int):
                values += (index, _INT.pack(arg))
            elif isinstance(arg, bytes):
                values += (index, arg)
            elif isinstance(arg, float):
                values += (index, scalar(arg, torch.float32))
            elif isinstance(arg, Varying):
                values += (index, arg.data)
                varying.append((index, arg))
            elif isinstance(arg, Whole):
                if arg.tensor is None:
                    objects += (index, None)
                else:
                    blocks.append((index, block_of(arg.tensor)))
            elif isinstance(arg, IndexErrors):
                checks = True
                objects += (index, runtime.error_flag)
                index += 1
                values += (index, _INT.pack(runtime.error_code(arg.source)))
            elif isinstance(arg, (list, tuple)):
                values += (index, _DIMS.pack(*arg, *(0,) * (MAX_RANK - len(arg))))
            else:
                objects += (index, arg)
            index += 1
    except struct.error as error:
        raise Declined(f"an argument is too large for the OpenCL kernel ({error})") from None
    return tuple(values), tuple(objects), blocks, varying, checks
