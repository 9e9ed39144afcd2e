"""Takes home folders and user names out of what is meant to be published."""

import getpass
import os
import re

from opshim._base.logs import ignoring
from opshim.report.document import Document, map_text

# One backslash or the several of a repr; forward slashes may be doubled in a URL.
_SLASH = r"[\\/]+"
_WORD = r"""[^\\/\s"'`<>|:;,()\[\]]+"""
# A Windows user name may hold spaces and apostrophes; a slash after it shows where it ends.
_SPACED = r"""[^\\/\n"`<>|:;,]{0,40}?[^\\/\s"`<>|:;,](?=[\\/])"""
_WINDOWS = (
    rf"(?:\b[a-z]:|(?<![\w/])/(?:mnt/|cygdrive/)?[a-z]){_SLASH}(?:Users|Documents and Settings)"
)
_POSIX = r"(?<![\w.])(?:/var|/usr|/export)?/(?:home\d?|Users)"
_HOMES = re.compile(
    rf"{_WINDOWS}{_SLASH}({_SPACED}|{_WORD})|{_POSIX}/({_WORD})|(?<![\w.])/root(?![\w.-])",
    re.IGNORECASE,
)
_PATH = re.compile(r"(?<!\S)[^\s\\/@]*[\\/@]\S*")


def anonymous(document: Document) -> Document:
    """A copy with `~` for each home folder, and `USER` for a user's name in any other path.

    A report may come from another machine, so names are learnt from its text as well.
    """
    names = set()
    with ignoring(OSError, KeyError, ImportError):
        names.add(getpass.getuser())
    own = _own_home()

    def shorten(match: re.Match[str]) -> str:
        names.add(match[1] or match[2] or "")
        return "~"

    document = map_text(document, lambda text: _HOMES.sub(shorten, own.sub("~", text)))
    known = "|".join(re.escape(name) for name in sorted(names, key=len, reverse=True) if name)
    if not known:
        return document
    # Only in paths and addresses: a user called max must not cost the report its aten::max.
    name = re.compile(rf"(?<![^\W_])(?<!::)(?:{known})(?![^\W_])", re.IGNORECASE)
    return map_text(document, lambda text: _PATH.sub(lambda m: name.sub("USER", m[0]), text))


def _own_home() -> re.Pattern[str]:
    """This user's home folder, wherever it is and however its slashes are written."""
    parts = re.split(_SLASH, os.path.expanduser("~").rstrip("\\/"))
    if len(parts) < 2:
        return re.compile(r"(?!)")
    return re.compile(rf"(?<![\w.]){_SLASH.join(map(re.escape, parts))}(?![\w-])", re.IGNORECASE)
