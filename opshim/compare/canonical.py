"""Ops with more than one right answer, and the form in which all their right answers agree.

A form takes the call's arguments by name and its results, all on the CPU, and returns the values
to compare. It is applied to the device's results and to the CPU's alike.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opshim._torch.ops import Op

Arguments = Mapping[str, Any]
Form = Callable[[Arguments, list[Any]], list[Any]]

#: The families in which even the first result's shape is the backend's choice.
FREE_SHAPE = ("_cdist_backward",)
_FORMS: dict[str, Form] = {}


def family(op: Op) -> str:
    """The name that an op shares with its in-place and `out=` forms."""
    name = op.name().partition(".")[0].removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


def canonical(op: Op, arguments: Arguments, results: list[Any]) -> list[Any]:
    form = _FORMS.get(family(op))
    return form(arguments, results) if form else results


def _form(names: str) -> Callable[[Form], Form]:
    def add(form: Form) -> Form:
        _FORMS.update(dict.fromkeys(names.split(), form))
        return form

    return add


def _picked(source: Tensor, dim: int, indices: Tensor) -> Tensor:
    if source.dim() == 0 or source.numel() == 0:
        return indices
    along = indices if indices.dim() == source.dim() else indices.unsqueeze(dim)
    return source.gather(dim, along).reshape(indices.shape)


@_form("max min median nanmedian kthvalue cummax cummin")
def _ties(arguments: Arguments, results: list[Any]) -> list[Any]:
    if len(results) == 1:
        return results
    values, indices = results
    return [values, _picked(arguments["self"], arguments["dim"], indices)]


@_form("argmax argmin")
def _tied_index(arguments: Arguments, results: list[Any]) -> list[Any]:
    source, dim = arguments["self"], arguments["dim"]
    if dim is None:
        return [_picked(source.flatten(), 0, results[0].flatten())]
    return [_picked(source, dim, results[0])]


@_form("mode")
def _equally_common(arguments: Arguments, results: list[Any]) -> list[Any]:
    source, dim = arguments["self"], arguments["dim"]
    values, indices = results
    if source.dim() == 0:
        return results
    along = values if values.dim() == source.dim() else values.unsqueeze(dim)
    return [(source == along).sum(dim), _picked(source, dim, indices) == values]


@_form("sort topk")
def _tied_order(arguments: Arguments, results: list[Any]) -> list[Any]:
    source, dim = arguments["self"], arguments["dim"]
    if arguments.get("stable") or source.dim() == 0:
        return results
    values, indices = results
    if not arguments.get("sorted", True):
        values, order = values.sort(dim)
        indices = indices.gather(dim, order)
    repeated = indices.sort(dim).values.diff(dim=dim) == 0
    return [values, _picked(source, dim, indices), repeated]


def _pooled(axes: int, arguments: Arguments, results: list[Any]) -> list[Any]:
    values, indices = results
    return [values, _picked(arguments["self"].flatten(-axes), -1, indices.flatten(-axes))]


_form("max_pool2d_with_indices adaptive_max_pool2d fractional_max_pool2d")(partial(_pooled, 2))
_form("max_pool3d_with_indices adaptive_max_pool3d fractional_max_pool3d")(partial(_pooled, 3))


@_form("_unique _unique2")
def _any_order(arguments: Arguments, results: list[Any]) -> list[Any]:
    values, inverse, *counts = results
    order = torch.arange(len(values)) if arguments["sorted"] else values.argsort(stable=True)
    return [
        values[order],
        values[inverse] if arguments["return_inverse"] else None,
        counts[0][order] if arguments.get("return_counts") else None,
    ]


@_form("unique_dim unique_consecutive unique_dim_consecutive")
def _only_what_was_asked(arguments: Arguments, results: list[Any]) -> list[Any]:
    asked = (True, arguments["return_inverse"], arguments["return_counts"])
    return [result if wanted else None for result, wanted in zip(results, asked, strict=True)]


def _unless_contested(result: Tensor, writes: Tensor) -> list[Any]:
    """Where several indices name one element, any of the values may win."""
    return [torch.where(writes.reshape(result.shape) > 1, result.new_zeros(()), result)]


def _counter(arguments: Arguments) -> Tensor:
    return torch.zeros(arguments["self"].shape, dtype=torch.int64)


@_form("scatter")
def _contested_scatter(arguments: Arguments, results: list[Any]) -> list[Any]:
    if "src" not in arguments or "reduce" in arguments:
        return results
    index = arguments["index"]
    ones = torch.ones(index.shape, dtype=torch.int64)
    writes = _counter(arguments).scatter_add(arguments["dim"], index, ones)
    return _unless_contested(results[0], writes)


@_form("index_put _index_put_impl _unsafe_index_put put")
def _contested_put(arguments: Arguments, results: list[Any]) -> list[Any]:
    if arguments["accumulate"]:
        return results
    writes, indices = _counter(arguments), arguments.get("indices")
    if indices is None:
        writes, indices = writes.flatten(), [arguments["index"]]
    writes = torch.ops.aten.index_put(writes, indices, torch.tensor(1), True)
    return _unless_contested(results[0], writes)


@_form("index_copy")
def _contested_copy(arguments: Arguments, results: list[Any]) -> list[Any]:
    ones = torch.ones(arguments["source"].shape, dtype=torch.int64)
    writes = _counter(arguments).index_add(arguments["dim"], arguments["index"], ones)
    return _unless_contested(results[0], writes)


@_form("max_unpool2d max_unpool3d")
def _contested_unpool(arguments: Arguments, results: list[Any]) -> list[Any]:
    axes = len(arguments["output_size"])
    indices = arguments["indices"].flatten(-axes)
    writes = torch.zeros(results[0].flatten(-axes).shape, dtype=torch.int64)
    return _unless_contested(results[0], writes.scatter_add(-1, indices, torch.ones_like(indices)))


@_form("_linalg_eigh")
def _symmetric_eigenvectors(arguments: Arguments, results: list[Any]) -> list[Any]:
    values, vectors = results
    if not arguments["compute_v"]:
        return [values]
    return [values, (vectors * values.unsqueeze(-2)) @ vectors.mH, vectors.mH @ vectors]


@_form("linalg_eig linalg_eigvals _linalg_eigvals")
def _eigenvectors(arguments: Arguments, results: list[Any]) -> list[Any]:
    values, *vectors = results
    forms = [values.real.sort().values, values.imag.sort().values]
    for basis in vectors:
        matrix = arguments["self"].to(basis.dtype)
        residual = matrix @ basis - basis * values.unsqueeze(-2)
        # Added to the matrix, so that the tolerance is at the matrix's scale.
        forms += [matrix + residual, torch.linalg.vector_norm(basis, dim=-2)]
    return forms


@_form("_linalg_svd")
def _singular_vectors(arguments: Arguments, results: list[Any]) -> list[Any]:
    left, values, right = results
    if not arguments["compute_uv"]:
        return [values]
    rank = values.shape[-1]
    product = (left[..., :rank] * values.unsqueeze(-2)) @ right[..., :rank, :]
    return [values, product, left.mH @ left, right @ right.mH]


@_form("linalg_qr")
def _qr_signs(arguments: Arguments, results: list[Any]) -> list[Any]:
    q, r = results
    return [r.mH @ r] if arguments["mode"] == "r" else [q @ r, q.mH @ q, r.tril(-1)]


@_form("geqrf")
def _reflector_signs(arguments: Arguments, results: list[Any]) -> list[Any]:
    r = results[0].triu()
    return [r.mH @ r]


@_form("linalg_lu")
def _pivot_order(arguments: Arguments, results: list[Any]) -> list[Any]:
    permutation, lower, upper = results
    return [permutation @ lower @ upper if arguments["pivot"] else lower @ upper]


@_form("linalg_lu_factor_ex")
def _packed_pivot_order(arguments: Arguments, results: list[Any]) -> list[Any]:
    return _pivot_order({"pivot": True}, list(torch.lu_unpack(results[0], results[1])))


@_form(
    "_linalg_det _linalg_solve_ex linalg_lstsq _ctc_loss _embedding_bag "
    "_embedding_bag_forward_only triangular_solve log_sigmoid_forward _thnn_fused_gru_cell"
)
def _first_result(arguments: Arguments, results: list[Any]) -> list[Any]:
    """The other results are scratch space, parts of which are never written."""
    return results[:1]


_form("_linalg_slogdet _thnn_fused_lstm_cell")(lambda arguments, results: results[:2])


@_form("_cdist_backward")
def _broadcast_or_summed(arguments: Arguments, results: list[Any]) -> list[Any]:
    """Autograd sums a gradient over the broadcast axes, if the kernel has not."""
    return [results[0].sum_to_size(arguments["x1"].shape)]


@_form("nll_loss_forward nll_loss2d_forward")
def _weight_of_a_mean(arguments: Arguments, results: list[Any]) -> list[Any]:
    """Backward reads the total weight only to divide by it."""
    return results if arguments["reduction"] == 1 else results[:1]


@_form(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
    "_batch_norm_with_update _batch_norm_no_update native_layer_norm native_group_norm"
)
def _saved_statistics(arguments: Arguments, results: list[Any]) -> list[Any]:
    """Their shape and dtype are the backend's choice. Their meaning is not: whichever route
    serves the backward op reads them."""
    if not arguments.get("training", True) or len(results[1].flatten()) == 0:
        return results[:1]
    return [results[0], *(saved.flatten().to(results[0].dtype) for saved in results[1:3])]
