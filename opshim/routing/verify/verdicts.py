"""The verdicts of `verify="once"`, in a file that later runs and other processes share.

Each verdict is one line, appended as soon as it is known, since a backend may end the process at
any call. No lock is taken. A line that is lost or damaged only means that its call is checked
again: a route's verdict is filed under the fault that led to it, and never vouches for the kernel.
"""

import hashlib
import json
import logging
import zlib
from collections.abc import Callable, Hashable
from typing import Any

from opshim._base.errors import raise_if_signalled
from opshim._base.package import cache_folder
from opshim.backends.rules import Fault

_log = logging.getLogger(__name__)
_MOST_BYTES = 2**21
_MOST_FILES = 100


class Verdicts:
    """Those that hold for one `setup`. `note` hears of it if they cannot be kept."""

    def __init__(self, setup: str, note: Callable[[str], None]) -> None:
        self._path = (cache_folder() / "verdicts" / f"{_digest(setup)}.v1").absolute()
        self._note = note
        self._checks_left: dict[str, int] = {}
        #: Oldest first.
        self.faults: list[Fault] = []
        for line in filter(None, self._lines()):
            try:
                self._take(line)
            except (ValueError, TypeError) as error:
                _log.debug("A line of %s is damaged: %s", self._path, error)

    def checks_left(self, key: Hashable, default: int) -> int:
        return self._checks_left.get(_digest(key), default)

    def keep(self, key: Hashable, checks_left: int) -> None:
        if self._append([_digest(key), checks_left]):
            self._checks_left[_digest(key)] = checks_left

    def keep_fault(self, fault: Fault) -> None:
        if fault not in self.faults:
            self.faults.append(fault)
            self._append(fault.to_dict())

    def _lines(self) -> list[bytes]:
        try:
            if self._path.stat().st_size < _MOST_BYTES:
                return self._path.read_bytes().splitlines()
            self._path.unlink()  # It fills again with the calls that are still made.
        except OSError as error:
            raise_if_signalled(error)
            _log.debug("No verdicts were read: %s", error)
        return []

    def _take(self, line: bytes) -> None:
        checksum, _, text = line.partition(b" ")
        if int(checksum, 16) != zlib.crc32(text):
            return
        entry = json.loads(text)
        if isinstance(entry, dict):
            self.faults.append(Fault.from_dict(entry))
        else:
            digest, left = entry
            self._checks_left[digest] = min(left, self._checks_left.get(digest, left))

    def _append(self, entry: Any) -> bool:
        text = json.dumps(entry).encode("ascii")
        try:
            if not self._path.exists():
                self._make_room()
            with open(self._path, "ab") as file:
                if file.tell() >= _MOST_BYTES:
                    return False
                # The newline comes first, to end a line that a full disk has cut short.
                file.write(b"\n%08x %s" % (zlib.crc32(text), text))
        except OSError as error:
            raise_if_signalled(error)
            self._note(
                f"Verdicts could not be kept in the cache folder ({error.strerror}), so the next "
                "run checks again. OPSHIM_CACHE_DIR names another folder."
            )
            return False
        return True

    def _make_room(self) -> None:
        folder = self._path.parent
        folder.mkdir(parents=True, exist_ok=True)
        try:
            files = sorted(folder.glob("*.v1"), key=lambda path: -path.stat().st_mtime)
            for path in files[_MOST_FILES - 1 :]:
                path.unlink()
        except OSError as error:  # Another process may be doing the same.
            raise_if_signalled(error)
            _log.debug("Old verdicts were not removed: %s", error)


def _digest(key: Hashable) -> str:
    return hashlib.sha256(ascii(key).encode("ascii")).hexdigest()[:24]
