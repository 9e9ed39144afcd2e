"""Checking the op names that users type."""

from difflib import get_close_matches

from opshim._base.errors import InputError
from opshim._torch.ops import all_op_names, overloads


def require_op(name: str) -> str:
    """`name`, unless it is an aten op that does not exist. Other libraries may load later."""
    if name.startswith("aten::") and not overloads(name):
        close = get_close_matches(name, all_op_names(), n=1, cutoff=0.8)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise InputError(f"this torch has no op {name!r}{hint}")
    return name
