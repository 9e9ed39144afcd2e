"""Reading text as people's editors and shells save it, and writing it without ever leaving half."""

import codecs
import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from opshim._base.errors import InputError

StrPath = str | os.PathLike[str]

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


def encoding_of(data: bytes) -> str:
    """The Unicode encoding that the start of a file shows; UTF-8 if it shows none."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, mostly-ASCII UTF-16 shows as a zero in every other byte.
    even, odd = data[0:512:2], data[1:512:2]
    if odd.count(0) > len(odd) / 2 and 0 not in even:
        return "utf-16-le"
    if even.count(0) > len(even) / 2 and 0 not in odd:
        return "utf-16-be"
    return "utf-8"


def unreadable(path: StrPath, error: OSError | ValueError) -> InputError:
    """The one-line error for a file that would not open."""
    # Windows reports a folder as "Permission denied".
    cause = "it is a folder" if os.path.isdir(path) else getattr(error, "strerror", None) or error
    return InputError(f"cannot read {path}: {cause}")


def too_large(path: StrPath, limit: int) -> InputError:
    units = ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "bytes"))
    size, unit = next((size, unit) for size, unit in units if limit % size == 0)
    return InputError(f"{path} is larger than the limit of {limit // size} {unit}")


def read_text(path: StrPath, limit: int) -> str:
    """A file of at most `limit` bytes, as text with plain newlines and no byte-order mark."""
    try:
        with open(path, "rb") as file:
            # A pipe has no size, so the read is bounded as well.
            oversize = os.fstat(file.fileno()).st_size > limit
            data = b"" if oversize else file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None
    if oversize or len(data) > limit:
        raise too_large(path, limit)
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        if encoding != "utf-8" or data.startswith(codecs.BOM_UTF8):
            raise InputError(f"{path} is damaged: it is not valid {encoding.upper()}") from None
        text = data.decode("cp1252", errors="replace")  # what Windows editors call ANSI
    if "\0" in text:
        raise InputError(f"{path} is not a text file")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key[:40]!r} appears twice in one object")
        result[key] = value
    return result


def read_json(path: StrPath, limit: int) -> Any:
    """The JSON value in a file of at most `limit` bytes."""
    text = read_text(path, limit)
    if not text.strip():
        raise InputError(f"{path} is empty")
    try:
        return json.loads(text, object_pairs_hook=_unique_keys)
    except json.JSONDecodeError as error:
        if not text.lstrip().startswith(("{", "[")):
            raise InputError(f"{path} is not JSON: it begins {text.lstrip()[:24]!r}") from None
        cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        cause = "it is cut short" if cut else error.msg.removesuffix(" at")
        where = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{path} is not valid JSON: {cause} at {where}") from None
    except RecursionError:
        raise InputError(f"{path} is not valid JSON: it is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def check_writable(path: StrPath) -> None:
    """Refuse an output path before the work is done, where that can be foreseen."""
    target = os.path.abspath(path)
    if os.path.isdir(target):
        raise InputError(f"cannot write {path}: it is a folder")
    if os.path.exists(target):
        if not os.access(target, os.W_OK):
            raise InputError(f"cannot write {path}: it is read-only")
        return
    folder = next((parent for parent in Path(target).parents if os.path.exists(parent)), None)
    if folder is None:
        raise InputError(f"cannot write {path}: there is no such drive")
    if not folder.is_dir():
        raise InputError(f"cannot write {path}: {folder} is not a folder")
    if not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {path}: {folder} is read-only")


def write_atomic(path: StrPath, text: str) -> None:
    """Write UTF-8 so that `path` holds either its old content or all of the new."""
    data = text.encode("utf-8", errors="backslashreplace")
    try:
        check_writable(path)
        if os.path.exists(path) and not os.path.isfile(path):
            Path(path).write_bytes(data)  # a pipe or a device must not be replaced by a file
        else:
            _replace(Path(os.path.realpath(path)), data)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot write {path}: {cause}") from None


def _replace(target: Path, data: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    # Not tempfile: its files are private to their owner, whatever the umask says.
    scratch = target.with_name(f".opshim-{os.urandom(6).hex()}.tmp")
    try:
        with open(scratch, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            shutil.copymode(target, scratch)
        os.replace(scratch, target)
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()
