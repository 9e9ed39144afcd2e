"""Reading text as people's editors and shells save it, and writing it without ever leaving half."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from charset_normalizer import CharsetMatch, from_bytes

from opshim._base.errors import InputError, raise_if_signalled
from opshim._base.logs import ignoring

StrPath = str | os.PathLike[str]


def decode(data: bytes, encodings: tuple[str, ...], sample: int = 512) -> CharsetMatch | None:
    """The likeliest of the `encodings` that fit all of `data`, by its first `sample` bytes."""
    # Logs and JSON are not prose, so no reading is refused for the symbols that it holds.
    return from_bytes(
        data, 1, sample, threshold=10, cp_isolation=list(encodings), preemptive_behaviour=False
    ).best()


def unreadable(path: StrPath, error: OSError | ValueError) -> InputError:
    """The one-line error for a file that would not open."""
    # Windows reports a folder as "Permission denied".
    cause = "it is a folder" if os.path.isdir(path) else getattr(error, "strerror", None) or error
    return InputError(f"cannot read {path}: {cause}")


def too_large(path: StrPath, limit: int) -> InputError:
    units = ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "bytes"))
    size, unit = next((size, unit) for size, unit in units if limit % size == 0)
    return InputError(f"{path} is larger than the limit of {limit // size} {unit}")


def _json_text(path: StrPath, limit: int) -> str:
    """A file of at most `limit` bytes, as text with plain newlines and no byte-order mark."""
    try:
        with open(path, "rb") as file:
            # A pipe has no size, so the read is bounded as well.
            oversize = os.fstat(file.fileno()).st_size > limit
            data = b"" if oversize else file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise_if_signalled(error)
        raise unreadable(path, error) from None
    if oversize or len(data) > limit:
        raise too_large(path, limit)
    # JSON's first bytes show its form of Unicode, so the words in it need have no say. Latin-1 fits
    # any bytes, and stands for cp1252, which Windows editors call ANSI.
    reading = decode(data, (json.detect_encoding(data).removesuffix("-sig"), "latin_1"), sample=1)
    codec = None if reading is None else reading.encoding.replace("latin_1", "cp1252")
    if codec is None or "\0" in (text := data.decode(codec, "replace")):
        raise InputError(f"{path} is not a text file: it is not valid UTF-16, UTF-8 or ANSI")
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
    text = _json_text(path, limit)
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
        raise_if_signalled(error)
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
        if target.exists():
            with ignoring(OSError):
                shutil.copymode(target, scratch)
        os.replace(scratch, target)
    finally:
        with ignoring(OSError):
            scratch.unlink(missing_ok=True)
