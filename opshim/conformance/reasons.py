"""Why an entry is left out, compared loosely, or known to differ."""

from __future__ import annotations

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
    return set()


@dataclass(frozen=True)
class Known:
    """Entries that fail for a reason. It covers only the failures whose message it matches."""

    entries: str
    reason: str
    message: str = ""
    dtypes: str = "*"
    targets: str = "*"


KNOWN: tuple[Known, ...] = ()


def _among(name: str, patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())


def explain(outcome: Outcome, plan: Plan) -> str:
    """The named reasons for a failure, or "" if any part of it has none."""
    candidates = [
        known
        for known in KNOWN
        if _among(outcome.entry, known.entries)
        and _among(outcome.dtype, known.dtypes)
        and _among(plan.emulate or plan.device or "", known.targets)
    ]
    found = {}
    for message in [failure.message for failure in outcome.failures] or [outcome.detail]:
        match = next((k for k in candidates if re.search(k.message, message)), None)
        if match is None:
            return ""
        found[match.reason] = None
    return "; ".join(found)
