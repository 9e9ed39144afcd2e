"""Noticing that a backend's package has been imported, which torch does not announce."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


@contextmanager
def watch_imports(names: Collection[str], callback: Callable[[], None]) -> Iterator[None]:
    """Call back after each of these top-level modules that is first imported during the block."""

    class Finder:
        def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name, path) if name in names else None
            loader: Any = spec and spec.loader
            if loader is not None:
                execute = loader.exec_module

                def exec_module(module: Any) -> None:
                    execute(module)
                    callback()

                loader.exec_module = exec_module
            return spec

    finder = Finder()
    # Just ahead of the usual search, so that anyone who stands in for a package still wins.
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)  # type: ignore[arg-type]
    try:
        yield
    finally:
        # Python clears the list at shutdown, which is when a block that was never left ends.
        if finder in (sys.meta_path or ()):
            sys.meta_path.remove(finder)
