"""Why an entry is left out, compared loosely, or known to differ."""

import fnmatch
import re
from dataclasses import dataclass
from typing import Any

from opshim.conformance.results import Outcome, Plan

NOT_DENSE = dict.fromkeys(
    ("to_sparse", "sparse.mm.reduce", "sparse.sampled_addmm"), "it takes or makes sparse tensors"
)

# These return uninitialised memory, so only shapes and dtypes are compared.
UNINITIALISED = frozenset(
    ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
)


def unspecified_results(op: Any, args: Any) -> set[int]:
    """The positions of results that a kernel may fill as it likes, or leave out."""
    mask = args[-1] if args and isinstance(args[-1], list) else []
    if "backward" in op.name() and mask and all(isinstance(flag, bool) for flag in mask):
        return {i for i, wanted in enumerate(mask) if not wanted}
    if op.name() in ("aten::_embedding_bag", "aten::_embedding_bag_forward_only"):
        return {1, 2, 3}
    return set()


@dataclass(frozen=True)
class Known:
    """Entries that fail for a reason. It covers only the failures whose message it matches."""

    entries: str
    reason: str
    message: str = ""
    dtypes: str = "*"
    targets: str = "*"
    #: It holds only for samples with special values.
    special: bool = False


def _of_decompositions(reason: str, message: str, **scope: Any) -> Known:
    """A difference in some op's decomposition, whichever entry reaches it."""
    return Known("*", reason, message, targets="cpu", **scope)


def _of_directml(entries: str, reason: str, message: str) -> Known:
    return Known(entries, f"DirectML: {reason}", message, targets="directml")


_FEW_DIGITS = r"^(?:result|gradient) \d: (-?[\d.]{4})[\d.]*, not \1"

KNOWN: tuple[Known, ...] = (
    Known(
        "gather",
        "its out= overlaps the input only once it is resized, and the copies do not overlap",
        "returns a result where the CPU raises",
    ),
    Known(
        "*layer_norm",
        "torch's composite goes through batch norm, which loses digits on a row of one element",
        _FEW_DIGITS,
        targets="bare",
    ),
    _of_directml(
        "bfloat16", "it holds bfloat16 as float32", r"float32\S*( \S+)*, not torch.bfloat16"
    ),
    _of_directml(
        "as_strided as_strided.partial_views as_strided_scatter",
        "an offset that reaches torch's own function counts from the tensor, not from its storage",
        r"^(result|gradient|memory of input) \d",
    ),
    _of_directml(
        "pow atanh erfinv *layer_norm",
        "its powers, roots and erf are good to four to six digits",
        r"^(?:result|gradient) \d: (-?[\d.]{4})[\d.]*, not \1",
    ),
    _of_directml(
        "native_batch_norm _native_batch_norm_legit",
        "outside training it returns statistics, as CUDA does, where the CPU returns empty tensors",
        r"^result [12]: \S+, not torch.float32\[0\]",
    ),
    _of_directml(
        "fft.hfft2 fft.hfftn fft.ihfft2 fft.ihfftn",
        "under a dispatch mode, torch 2.4's own function writes out= but returns the input",
        r"^result 0: |^returns its argument",
    ),
    Known(
        "pow special.polygamma*",
        "torchvulkan: its kernel is good to four to six digits",
        _FEW_DIGITS,
        targets="vulkan",
    ),
    Known(
        "linalg.eigh linalg.eigvals",
        "torchvulkan: it gives eigenvectors of the other sign, or eigenvalues in another order",
        r"^(result|gradient) \d: [-(\d]",
        targets="vulkan",
    ),
    _of_decompositions(
        "the CPU's kernel ignores the strides of its out= tensor",
        r"aten::(_native_batch_norm_legit\.\w*out|avg_pool3d\.out|narrow_copy\.out): result",
    ),
    Known(
        "_softmax_backward_data",
        "on torch 2.4, the CPU's kernel ignores the strides of the softmax's result",
        r"^(aten::_softmax_backward_data\S*: result 0: \S+, not nan|result 0: \S+, not )",
    ),
    _of_decompositions(
        "torch 2.4 has no half-precision CPU kernel for it, as later releases do",
        r"aten::(adaptive_max_pool3d|grid_sampler|isin|max_unpool|re\w+ion_pad)\S*: accepts",
        dtypes="float16 bfloat16",
    ),
    Known(
        "nn.functional.conv3d",
        "the weight's gradient sums a thousand products in another order: the sixth digit differs",
        r"(?:convolution_backward: result|^gradient) 1: (-?[\d.]{5})\d*, not \1",
    ),
    _of_decompositions(
        "at a NaN, the CPU's vector loop gives 0 and its scalar loop the gradient",
        r"aten::(hardshrink|softshrink|hardtanh)_backward: .*, not -?0\.0,",
        special=True,
    ),
    _of_decompositions(
        "infinity is right, and the CPU gives NaN or, at a pole, a rounding error",
        r"aten::(gelu|polygamma|native_layer_norm|(var|std)_mean)\S*: result .: -?inf, not",
        special=True,
    ),
    Known(
        "nn.functional.conv*3d",
        "kernels differ in whether they multiply the zero padding by an infinite weight",
        ", not nan|: nan, not",
        special=True,
    ),
    Known(
        "*grid_sample*",
        "the CPU's kernel crashes on a reflected NaN coordinate",
        "Segmentation fault",
        special=True,
    ),
)


def _among(name: str, patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())


def explain(outcome: Outcome, plan: Plan) -> str:
    """The named reasons for a failure, or "" if any part of it has none."""
    candidates = [
        known
        for known in KNOWN
        if _among(outcome.entry, known.entries)
        and (plan.special or not known.special)
        and _among(outcome.dtype, known.dtypes)
        and _among(plan.emulate or plan.device or "", known.targets)
    ]
    found: dict[str, None] = {}
    for message in [failure.message for failure in outcome.failures] or [outcome.detail]:
        match = next((k for k in candidates if re.search(k.message, message)), None)
        if match is None:
            return ""
        found[match.reason] = None
    return "; ".join(found)
