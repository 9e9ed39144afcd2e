"""Everything that a kernel needs of the runtime. docs/opencl.md explains how to write one."""

# ruff: noqa: F401
import torch

from opshim._base.errors import Declined
from opshim.impls.opencl.runtime.compiler import cache_directory
from opshim.impls.opencl.runtime.context import current, no_replay
from opshim.impls.opencl.runtime.dtypes import bits_dtype, scalar
from opshim.impls.opencl.runtime.layout import empty_like
from opshim.impls.opencl.runtime.memory import aligned, block_of, constant, empty, to_device, zeros
from opshim.impls.opencl.runtime.platforms import Limits
from opshim.impls.opencl.runtime.programs import (
    Program,
    effort_of,
    index_errors,
    program,
    shrinking,
    source_program,
)
from opshim.impls.opencl.runtime.registry import composite, kernel
from opshim.impls.opencl.runtime.replay import forget_plans

aten = torch.ops.aten


def limits() -> Limits:
    return current().limits
