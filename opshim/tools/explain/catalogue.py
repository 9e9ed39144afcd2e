"""From a name as it was pasted to the op that it stands for."""

import re
from collections import defaultdict
from dataclasses import dataclass
from difflib import SequenceMatcher, get_close_matches
from functools import cache
from itertools import accumulate

from opshim._torch.ops import all_op_names
from opshim.backends.profile import load_profile, shipped_profiles

_WELL_FORMED = re.compile(r"\w+::[A-Za-z_]\w*(\.\w+)?")


@dataclass(frozen=True)
class Name:
    op: str
    written: str
    #: This torch or a shipped profile has the op. Otherwise `op` is only tidied.
    known: bool


def _loose(name: str) -> str:
    """Without case, and without the outer underscores that Markdown takes for emphasis."""
    namespace, _, rest = name.lower().rpartition("::")
    base, dot, overload = rest.partition(".")
    return f"{namespace}::{base.strip('_')}{dot}{overload.rstrip('_')}"


@cache
def _names() -> dict[str, list[str]]:
    """Every op, and every op without its overload, under its loose spelling."""
    names = set(all_op_names())
    for profile in map(load_profile, shipped_profiles()):
        names |= profile.kernels | profile.autograd_kernels
    index = defaultdict(list)
    for name in sorted(names | {name.partition(".")[0] for name in names}):
        index[_loose(name)].append(name)
    return dict(index)


def _tidy(written: str) -> str:
    name = written.strip(".:")
    if "::__" not in name and "::" in name:
        name = name.removesuffix("__")  # Markdown's bold
    if name.startswith("_aten::"):
        name = name.removesuffix("_")  # and its italics
    name = re.sub(r"^(?:torch\.ops\.)?aten\.", "aten::", name).removesuffix(".default")
    namespace, _, rest = name.rpartition("::")
    if not namespace or namespace.lower().endswith("aten"):
        namespace = "aten"
    return f"{namespace}::{rest}"


def _find(name: str) -> str | None:
    spellings = _names().get(_loose(name))
    if spellings is None and name.startswith("aten::"):
        # A dropped namespace need not have been aten.
        spellings = _names().get(_loose(name.replace("aten", "torchvision", 1)))
    if not spellings:
        return None
    return max(
        spellings, key=lambda known: SequenceMatcher(None, known.lower(), name.lower()).ratio()
    )


def resolve(pieces: tuple[str, ...]) -> Name | None:
    """The op that the first piece names, together with as many of the others as belong to it."""
    joined = list(accumulate(pieces))
    for text in reversed(joined):
        whole = text.lower().replace("aten::aten::", "aten::")
        if whole.count("::") <= 1 and (op := _find(_tidy(text))):
            return Name(op, text.strip(".:"), known=True)
    text = next((text for text in joined if "::" in text.rstrip(":")), joined[0])
    name = _tidy(text)
    return Name(name, text.strip(".:"), known=False) if _WELL_FORMED.fullmatch(name) else None


def nearest(name: str) -> str | None:
    """The known op that a misspelt or cut name most likely was."""
    loose, names = _loose(name), _names()
    namespace, _, rest = loose.partition("::")
    rests = [known.partition("::")[2] for known in names if known.startswith(f"{namespace}::")]
    longer = sorted((known for known in rests if known.startswith(rest)), key=len)
    close = longer if len(rest) > 3 and longer else get_close_matches(rest, rests, 1, 0.75)
    base = rest.partition(".")[0]
    close = close or [base] * (base in rests)
    return names[f"{namespace}::{close[0]}"][0] if close else None
