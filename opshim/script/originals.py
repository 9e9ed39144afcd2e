"""Keeping the files that an audited script replaces, to put them back if it does not finish.

A script that saves after every epoch would otherwise leave three steps' worth of weights in the
place of a trained model. Nothing here imports torch before it is needed: restoring needs none.
"""

import hashlib
import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from opshim._base.logs import ignoring
from opshim._base.package import cache_folder
from opshim._base.patches import PERMANENT, around, record

_CHECKPOINTS = (
    *(".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pkl", ".pickle", ".joblib"),
    *(".npy", ".npz", ".h5", ".onnx", ".tar", ".zip"),
)


def keep_originals(stack: ExitStack, folder: Path) -> None:
    import torch

    keeper = _Keeper(folder)
    sys.addaudithook(keeper.on_event)
    record(PERMANENT, "an audit hook for writes to files")

    # These write from native code, which Python's audit events do not cover.
    @around(stack, torch, "save")
    def save(original: Callable[..., Any], obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        keeper.keep(f, is_checkpoint=True)
        return original(obj, f, *args, **kwargs)

    @around(stack, torch.jit.RecursiveScriptModule, "save")
    def save_script(original: Callable[..., Any], module: Any, f: Any, **kwargs: Any) -> Any:
        keeper.keep(f, is_checkpoint=True)
        return original(module, f, **kwargs)

    if importlib.util.find_spec("safetensors") is not None:

        @around(stack, importlib.import_module("safetensors"), "serialize_file")
        def serialize(
            original: Callable[..., Any], data: Any, filename: Any, *a: Any, **k: Any
        ) -> Any:
            keeper.keep(filename, is_checkpoint=True)
            return original(data, filename, *a, **k)


class _Keeper:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._spool = os.path.realpath(folder.parent) + os.sep
        self._caches = [os.path.realpath(cache_folder() / name) for name in ("opencl", "verdicts")]
        self._seen: set[str] = set()

    def on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in ("open", "os.rename", "os.remove", "os.truncate", "shutil.rmtree"):
            return
        if event == "open":
            if args[2] & (os.O_WRONLY | os.O_RDWR) and not args[2] & os.O_APPEND:
                self.keep(args[0])
        elif event == "os.truncate":
            self.keep(args[0])
        elif event == "os.rename":
            self._keep_checkpoints(args[0])
            self.keep(args[1])
        elif args[1:] in ((), (None,), (-1,)):  # Else the name is relative to a descriptor.
            self._keep_checkpoints(args[0])

    def _keep_checkpoints(self, name: Any) -> None:
        path = os.fsdecode(name)
        inside = [os.path.join(top, file) for top, _, files in os.walk(path) for file in files]
        for file in (path, *inside):
            if file.lower().endswith(_CHECKPOINTS):
                self.keep(file)

    def keep(self, name: Any, is_checkpoint: bool = False) -> None:
        """Copy a file aside, the first time that it is touched. Failing to refuses the write."""
        if not isinstance(name, (str, bytes, os.PathLike)):
            return
        path = os.path.realpath(os.fsdecode(name))
        is_checkpoint = is_checkpoint or path.lower().endswith(_CHECKPOINTS)
        if path in self._seen or path.startswith(self._spool):
            return
        folder = os.path.dirname(path)
        if folder in self._caches or os.path.basename(folder) == "__pycache__":
            return
        has_content = os.path.isfile(path) and os.path.getsize(path) > 0
        if has_content or is_checkpoint:
            self._record(path, has_content)
        self._seen.add(path)

    def _record(self, path: str, has_content: bool) -> None:
        entry = self._folder / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
        if entry.exists():
            return
        self._folder.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=self._folder.parent))
        (draft / "path").write_bytes(os.fsencode(path))
        if has_content:
            shutil.copy2(path, draft / "content")
        with ignoring(OSError):  # Another process was first, so its copy is the older one.
            draft.rename(entry)


def kept_originals(folder: Path) -> Iterator[tuple[str, Path]]:
    """Each file that was touched, and the copy of what it held. A new checkpoint has no copy."""
    for entry in sorted(folder.glob("*")):
        yield os.fsdecode((entry / "path").read_bytes()), entry / "content"
