"""Finds the backends: the folders beside this file, and the entry points `opshim.backends`."""

import inspect
import logging
import warnings
from collections.abc import Iterator
from functools import cache
from importlib import import_module, metadata
from pathlib import Path

from opshim.backends.spec import BackendSpec

_log = logging.getLogger(__name__)
_HERE = Path(__file__).parent


def leave_out(what: str, error: BaseException) -> None:
    """Another package's mistake must not take the other backends with it."""
    _log.debug("%s does not load", what, exc_info=error)
    warnings.warn(f"opshim leaves out {what}: {type(error).__name__}: {error}", stacklevel=2)


@cache
def _from_packages() -> list[tuple[BackendSpec, Path]]:
    found = []
    for point in metadata.entry_points(group="opshim.backends"):
        try:
            kind = point.load()
            if not (isinstance(kind, type) and issubclass(kind, BackendSpec) and kind.module):
                raise TypeError("it must be a subclass of BackendSpec that sets `module`")
            found.append((kind(point.name.lower()), Path(inspect.getfile(kind)).parent))
        except (Exception, SystemExit) as error:
            leave_out(f"the backend {point.name!r} (entry point {point.value})", error)
    return found


@cache
def specs() -> dict[str, BackendSpec]:
    """Each spec by its name, in order of priority. A package's own replaces opshim's."""
    names = sorted(path.parent.name for path in _HERE.glob("*/__init__.py"))
    found = {name: import_module(f"{__package__}.{name}").Spec(name) for name in names}
    found |= {spec.name: spec for spec, _ in _from_packages()}
    return dict(sorted(found.items(), key=lambda item: item[1].priority))


@cache
def spec_of(name: str) -> BackendSpec:
    """The spec with this name or alias. An unknown backend gets the defaults."""
    aliased = (spec for spec in specs().values() if name in spec.aliases)
    return specs().get(name) or next(aliased, BackendSpec(name))


def built_in() -> list[str]:
    """The names of torch's own accelerators."""
    return [name for name, spec in specs().items() if spec.module == "torch"]


def packages() -> dict[str, BackendSpec]:
    """The out-of-tree backends, by the module that brings each."""
    return {s.module: s for s in specs().values() if s.module not in ("torch", "opshim")}


def files(pattern: str) -> Iterator[tuple[str, Path]]:
    """The matching files in every backend's folder, with the backend's name. Packages come last."""
    shipped = [(folder.name, folder) for folder in sorted(_HERE.iterdir()) if folder.is_dir()]
    for name, folder in [*shipped, *((spec.name, folder) for spec, folder in _from_packages())]:
        yield from ((name, path) for path in sorted(folder.glob(pattern)))
