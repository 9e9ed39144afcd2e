"""Sparse and nested layouts: their dispatch keys and their memory."""

import torch
from torch import Tensor
from torch._C import DispatchKey

from opshim._torch.arguments import has_storage, memory_id
from opshim._torch.dispatcher import has_kernel


def sparse_keys(key: str) -> list[str]:
    """The dispatch keys of a backend's sparse tensors, the coordinate layout's first."""
    return [name for name in (f"Sparse{key}", f"SparseCsr{key}") if _is_key(name)]


def _is_key(name: str) -> bool:
    """Torch raises on the names of some members of `DispatchKey`, such as NestedTensorMPS."""
    return torch._C._parse_dispatch_key(name) not in (None, DispatchKey.Undefined)


def holds_sparse_tensors(key: str) -> bool:
    constructor = "aten::_sparse_coo_tensor_with_dims_and_tensors"
    return any(has_kernel(constructor, name) for name in sparse_keys(key)[:1])


def holds_nested_tensors(key: str) -> bool:
    nested = f"NestedTensor{key}"
    return _is_key(nested) and has_kernel("aten::unbind.int", nested)


def memory_ids(tensor: Tensor) -> set[int]:
    """The memory that a view of this tensor can share."""
    if has_storage(tensor) or not (tensor.is_cpu or tensor.is_sparse):
        return {memory_id(tensor)}
    tensor = tensor.detach()
    if tensor.layout is torch.sparse_coo:
        parts = [tensor._values(), tensor._indices()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]
    else:
        parts = []
    return set(map(memory_id, parts))
