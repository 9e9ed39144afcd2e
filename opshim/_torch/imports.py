"""Noticing that a module has been imported, which Python does not announce."""

import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from opshim._base.patches import insert


def on_import(
    stack: ExitStack, names: Collection[str], callback: Callable[[ModuleType], None]
) -> None:
    """Give `callback` each of these modules: now if it is loaded, or else once it has been."""
    for module in filter(None, map(sys.modules.get, names)):
        callback(module)
    if awaited := [name for name in names if name not in sys.modules]:
        watch_imports(stack, awaited, callback)


def watch_imports(
    stack: ExitStack, names: Collection[str], callback: Callable[[ModuleType], None]
) -> None:
    """Give `callback` each of these modules that is first imported before `stack` is closed."""

    class Finder:
        def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
            if name not in names:
                return None
            # The finders behind this one may be watching too, or serve an editable install.
            finders: list[Any] = sys.meta_path
            later = [f for f in finders[finders.index(self) + 1 :] if hasattr(f, "find_spec")]
            spec = next(filter(None, (each.find_spec(name, path) for each in later)), None)
            loader: Any = spec and spec.loader
            if loader is not None:
                execute = loader.exec_module

                def exec_module(module: Any) -> None:
                    vars(loader).pop("exec_module", None)  # The module keeps its loader.
                    execute(module)
                    callback(module)

                loader.exec_module = exec_module
            return spec

    # Just ahead of the usual search, so that a finder which substitutes a package still wins.
    index = sys.meta_path.index(PathFinder)  # type: ignore[arg-type]
    insert(stack, f"import hook for {', '.join(names)}", sys.meta_path, Finder(), index)
