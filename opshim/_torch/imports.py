"""Noticing that a backend's package has been imported, which torch does not announce."""

import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from opshim._base.patches import insert


def watch_imports(names: Collection[str], callback: Callable[[], None]) -> ExitStack:
    """Call back after each of these modules that is first imported before the stack is closed."""

    class Finder:
        def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name, path) if name in names else None
            loader: Any = spec and spec.loader
            if loader is not None:

                def exec_module(module: Any) -> None:
                    del loader.exec_module  # The module keeps its loader.
                    loader.exec_module(module)
                    callback()

                loader.exec_module = exec_module
            return spec

    stack = ExitStack()
    # Just ahead of the usual search, so that a finder which substitutes a package still wins.
    index = sys.meta_path.index(PathFinder)  # type: ignore[arg-type]
    insert(stack, f"import hook for {', '.join(names)}", sys.meta_path, Finder(), index)
    return stack
