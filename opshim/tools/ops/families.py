"""Sorting ops into the families in which people think of them."""

import re

import torch

from opshim._torch.ops import Op, overloads
from opshim.impls.variants import functional_of

# The first match wins. Each pattern is searched in the name without its outer underscores.
_PATTERNS = {
    "optimizer": r"^foreach|^fused_(adam|sgd|adagrad)|^amp_",
    "quantized": r"quant|^q_|int_repr|qscheme|int[48]pack|qparams|obs_fq|^fbgemm",
    "sparse": r"sparse|coalesce|^c?(row|col)_indices|^(indices|values|nnz|dim[IV])$|spdiags|sspadd",
    "nested": r"nested|jagged",
    "attention": r"attention|^transform",
    "recurrent": r"lstm|gru|rnn|pack_padded",
    "convolution": r"conv(?!ert)|im2col|col2im",
    "pooling": r"pool",
    "loss": r"loss|entropy|^kl_div",
    "linalg": r"linalg|cholesky|^lu_|geqrf|ormqr|_solve|^[cp]dist|^trace$|^inverse",
    "normalization": r"(batch|layer|group|rms|weight|instance)_norm|^renorm|softmax",
    "resampling": r"upsample|grid_sampl|affine_grid|pad(\dd|_nd)|shuffle",
    "fft": r"fft",
    "special": r"^special_",
    "matmul": r"^(add|badd)?b?m[mv]$|_mm(_v\d)?$|^addmm|^v?dot$|matmul|linear|^addr$|^einsum",
    "indexing": r"index|gather|scatter|^masked|embedding|^take|^put$|nonzero|^where|interleave",
    "sorting": r"sort|topk|kthvalue|median|^mode$|unique|bucketize|^isin$|^hist|bincount",
    "reduction": r"^(log)?cum|^(arg|a)?(min|max)+$|^(nan)?(sum|mean)$|^(prod|std|var|norm|all|any)"
    r"(_mean)?$|logsumexp|segment_reduce|^equal$|^hash",
    "memory": r"copy|^empty|resize|^set$|^is_set|view|strided|reshape|^unfold"
    r"|^alias|^split|scalar_dense|^clone",
    "creation": r"^(arange|range|linspace|logspace|eye|fill|zeros?|ones|full|new_\w+)(_like)?$"
    r"|tri[lu]_indices|zerotensor",
    "shape": r"^(cat|stack|flip|roll|repeat|tri[lu]|chunk_cat|block_diag|diag\w*)$",
    "activation": r"elu|^hard|silu|mish|softplus|shrink|threshold|^glu|^log_sigmoid",
    "pointwise": r"^(floor_divide|complex|polar)$",
}

FAMILIES = tuple(sorted([*_PATTERNS, "random", "other"]))


def family_of(op: Op) -> str:
    """One of `FAMILIES`, or the library's name for an op outside aten."""
    namespace, _, name = op.name().partition(".")[0].partition("::")
    if namespace != "aten":
        return namespace
    for family, pattern in _PATTERNS.items():
        if re.search(pattern, name.strip("_")):
            return family
    # Torch leaves the tags off many in-place and `out=` forms.
    forms = [*overloads(f"aten::{name}"), functional_of(op) or op]
    tags = {tag for form in forms for tag in form.tags}
    if torch.Tag.nondeterministic_seeded in tags:
        return "random"
    return "pointwise" if torch.Tag.pointwise in tags else "other"
