"""Python imports this at its start, in each child of a script that opshim runs.

It loads nothing until the child imports torch, opshim or a backend. It may meet any Python.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder


class _Finder:
    def __init__(self, prefix: str, home: str, names: str) -> None:
        self._prefix, self._home, self._names = prefix, home, names.split()

    def find_spec(self, name: str, path: None = None, target: None = None) -> "ModuleSpec | None":
        if name not in self._names:
            return None
        # The real one, for a caller that only wants to know where the package is.
        spec = PathFinder.find_spec(name)
        if spec is None and name != "torch":
            spec = ModuleSpec(name, None)
        if spec is not None:
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: object) -> None:
        """Join the job, then put the real module in the place of this empty one."""
        name = module.__name__  # type: ignore[attr-defined]
        del sys.modules[name]
        sys.meta_path.remove(self)  # type: ignore[arg-type]
        if sys.prefix != self._prefix:
            problem = "is in another environment, so it runs without opshim"
            print("opshim:", sys.executable, problem, file=sys.stderr)
        else:
            sys.path.insert(0, self._home)
            __import__("opshim")
            del sys.path[0]
            __import__("opshim.script.process", fromlist=["join_job"]).join_job()
        __import__(name)


def _starts_by_itself() -> bool:
    """Whether this is an opshim command, or a process of multiprocessing, which has its own way."""
    program = os.path.splitext(os.path.basename(sys.argv[0]))[0]
    words = getattr(sys, "orig_argv", [])
    before = words[: len(words) - len(sys.argv) + 1][-2:]
    if before[:1] == ["-c"]:
        return before[-1].startswith(("from multiprocessing.", "import sys; from multiprocessing."))
    return program == "opshim" or before == ["-m", "opshim"]


def _start() -> None:
    settings = os.environ.get("OPSHIM_JOB")
    if settings and not _starts_by_itself():
        sys.meta_path.insert(0, _Finder(*settings.split("\n")[:3]))  # type: ignore[arg-type]
    # This file hides the environment's own sitecustomize, if it has one.
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if PathFinder.find_spec("sitecustomize") is not None:
        del sys.modules["sitecustomize"]
        __import__("sitecustomize")


if __name__ == "sitecustomize":
    _start()
