"""Loops over lists of tensors: one launch covers as many as its arguments can hold.

OpenCL 1.2 has no table of pointers, so each tensor is an argument of its own. A work-group finds
its tensor by its number, and covers one chunk of it.
"""

import functools
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opshim._base.errors import Declined
from opshim._torch.strides import is_dense
from opshim.impls.opencl.codegen import statements as code
from opshim.impls.opencl.runtime.context import current
from opshim.impls.opencl.runtime.dtypes import c_type, scalar
from opshim.impls.opencl.runtime.memory import block_of, check_size
from opshim.impls.opencl.runtime.programs import (
    Whole,
    effort_of,
    fill_in,
    read_sources,
    shrinking,
    source_program,
)
from opshim.impls.opencl.runtime.recording import Varying

_QUADS = 4  # for each work-item
_FEW, _MANY = 8, 48  # tensors in a launch; two sizes, since every unused place costs time too
_FILLING = bytes(_MANY * 8 * 8)  # the last launch takes a full table of numbers too
_RESERVED_BYTES = 160  # of the arguments, for the shared tensors


class Job(NamedTuple):
    """C statements, and the names that they use. Element `i` of each list has the list's name."""

    body: str
    read: tuple[str, ...] = ()
    updated: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    #: Lists of float32 tensors with one element, such as an optimizer's step counts.
    singles: tuple[str, ...] = ()
    #: Numbers of type `C`, and ints, that each tensor has one of.
    numbers: tuple[str, ...] = ()
    ints: tuple[str, ...] = ()
    #: Pointers that are the same for all tensors. `S_name` is the dtype of each.
    shared: tuple[str, ...] = ()
    #: Statements that each work-item runs once. `chunk` numbers the work-groups of all launches.
    before: str = ""
    after: str = ""

    @property
    def lists(self) -> tuple[str, ...]:
        return self.read + self.updated + self.written


def numbers_for(columns: Sequence[Any], count: int, dtype: torch.dtype) -> Varying:
    """The values of a job's `numbers`. Each column is one number, or one for each tensor."""
    if list in map(type, columns):
        lists = [c if type(c) is list else [c] * count for c in columns]
        columns, count = [value for row in zip(*lists, strict=True) for value in row], 1
    try:
        data = struct.pack(f"{len(columns)}{c_type(dtype).code}", *columns)
    except (OverflowError, struct.error):
        data = b"".join(scalar(value, dtype) for value in columns)
    return Varying(data * count + _FILLING)


def chunks_of(tensor: Tensor) -> int:
    return -(-tensor.numel() // (current().limits.group * 4 * _QUADS))


def alike(lists: Sequence[Sequence[Tensor]]) -> bool:
    """Whether all have one dtype, and each row's tensors are dense with the same layout."""
    if not lists[0] or any(len(each) != len(lists[0]) for each in lists):
        return False
    dtype = lists[0][0].dtype
    for row in zip(*lists, strict=True):
        first = row[0]
        if not first.is_contiguous() and not is_dense(first):
            return False
        for t in row:
            if t.is_cpu or t.dtype != dtype or t.shape != first.shape:
                return False
            if t.stride() != first.stride() and not (t.is_contiguous() and first.is_contiguous()):
                return False
    return True


def independent(written: Iterable[Sequence[Tensor]], read: Iterable[Sequence[Tensor]]) -> bool:
    """Whether no dense tensor that is written overlaps any other, but itself in its own row."""
    places: dict[tuple[int, int, int, int], bool] = {}
    for writes, lists in ((False, read), (True, written)):
        for tensors in lists:
            for row, t in enumerate(tensors):
                if t.numel() and not t.is_cpu:
                    start = int(t.storage_offset()) * t.element_size()
                    place = (block_of(t).pointer, start, start + t.nbytes, row)
                    if places.get(place):
                        return False
                    places[place] = writes
    last, reach, written_reach = None, 0, 0
    for (buffer, start, end, _), writes in sorted(places.items()):
        if buffer != last:
            last, reach, written_reach = buffer, 0, 0
        if start < (reach if writes else written_reach):
            return False
        reach = max(reach, end)
        written_reach = max(written_reach, end if writes else 0)
    return True


@shrinking
def run(
    job: Job,
    tensors: Mapping[str, Any],
    numbers: Varying | None = None,
    ints: Sequence[Sequence[int]] = (),
    dtype: torch.dtype | None = None,
) -> None:
    """Runs the job on lists that are `alike`. `dtype` overrides theirs, for moving bits."""
    lists = [tensors[name] for name in job.lists + job.singles]
    dtype = dtype or lists[0][0].dtype
    shared = [tensors[name] for name in job.shared]
    limits = current().limits
    number_bytes = len(job.numbers) * struct.calcsize(c_type(dtype).code)
    slot_bytes = 12 * len(lists) + 8 + 4 * len(job.ints) + number_bytes
    slots = min(_MANY, (limits.argument_bytes - _RESERVED_BYTES) // slot_bytes)
    if slots < 1:
        raise Declined("the device takes too few kernel arguments")
    if len(lists[0]) <= _FEW or limits.is_cpu:
        slots = min(slots, _FEW)
    built = source_program(
        _source(job, slots),
        ACC=dtype,
        GROUP=limits.group,
        **{f"T_{name}": dtype for name in job.lists},
        **{f"S_{name}": t.dtype for name, t in zip(job.shared, shared, strict=True)},
    )
    for t in (t for each in lists for t in each):
        check_size(t.storage_offset() + t.numel())
    done, effort = 0, effort_of(limits.group, 4 * _QUADS * len(lists))
    for start in range(0, len(lists[0]), slots):
        table: list[int] = []
        pointers: list[Whole] = []
        groups = 0
        rows = range(start, min(start + slots, len(lists[0])))
        for r in rows:
            row = [each[r] for each in lists]
            table += (groups, row[0].numel(), *(t.storage_offset() for t in row))
            table += [column[r] for column in ints]
            pointers += [Whole(t if t.numel() else None) for t in row]
            groups += chunks_of(row[0])
        for _ in range(slots - len(rows)):
            table += (groups, *[0] * (1 + len(lists) + len(ints)))
            pointers += [Whole(None)] * len(lists)
        values = [numbers.part(start * number_bytes, slots * number_bytes)] if numbers else []
        packed = struct.pack(f"{len(table)}i", *table)
        arguments = done, packed, *values, *shared, *pointers
        built.launch("batch", groups, limits.group, *arguments, effort=effort)
        done += groups


def _choose(job: Job, first: int, end: int) -> str:
    """A binary search with constant subscripts: others would copy the table to slow memory."""
    if end - first > 1:
        middle = (first + end) // 2
        return (
            f"if (group_ < table_.row[{middle}].first) {{ {_choose(job, first, middle)} }}\n"
            f"else {{ {_choose(job, middle, end)} }}"
        )
    taken = [f"row_ = table_.row[{first}];"]
    taken += [f"{name}_data = {name}_{first}_;" for name in job.lists + job.singles]
    taken += [f"{name} = numbers_.row[{first}][{k}];" for k, name in enumerate(job.numbers)]
    return " ".join(taken)


@functools.cache
def _source(job: Job, rows: int) -> str:
    types = dict.fromkeys(job.lists, "ACC") | dict.fromkeys(job.singles, "float")
    roles = {"read": job.read, "update": job.updated, "write": job.written}
    slots = [code.Slot(name, role, "packed") for role, names in roles.items() for name in names]
    parameters = [
        "int done_, table_t table_",
        *["numbers_t numbers_"] * bool(job.numbers),
        *(f"OUT(S_{name}, {name})" for name in job.shared),
        *(f"__global {c}* {name}_{r}_" for r in range(rows) for name, c in types.items()),
    ]
    prologue = [
        *(f"SEEK({name});" for name in job.shared),
        *(f"__global {c}* {name}_data;" for name, c in types.items()),
        *(f"C {name};" for name in job.numbers),
        _choose(job, 0, rows),
        *(f"{name}_data += row_.{name};" for name in types),
        *(f"const C {name} = *{name}_data;" for name in job.singles),
        *(f"const int {name} = row_.{name};" for name in job.ints),
        job.before,
    ]
    locate = "".join(f"const int {name}_at = at_;" for name in job.lists)
    body = f"const int i = at_ + part;\n{job.body}"
    kernel = fill_in(
        "codegen/tensor_lists.cl",
        members=", ".join(["first", "count", *types, *job.ints]),
        rows=rows,
        numbers=len(job.numbers) or 1,
        parameters=", ".join(parameters),
        prologue="\n".join(prologue),
        offsets=" | ".join(f"row_.{name}" for name in job.lists),
        quads=_QUADS,
        vector=locate + code.visit(slots, 4, body),
        single=locate + code.visit(slots, 1, body),
        after=job.after,
    )
    return f"typedef ACC_C C;\n{read_sources('codegen/pointwise.cl')}\n{kernel}"
