"""Running a file or a module as `python` would."""

import builtins
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import traceback
import zipfile
from types import ModuleType

from opshim._base.errors import InputError
from opshim.script.job import Program

_OWN_FOLDER = os.path.dirname(__file__)


def prepare(program: Program) -> None:
    """Set `sys.path` and `sys.argv` as Python would for this program."""
    if not getattr(sys.flags, "safe_path", False):
        folder = os.path.dirname(os.path.realpath(program.target))
        sys.path[0] = os.getcwd() if program.is_module else folder
    sys.argv[:] = [program.target, *program.args]
    top = program.target.partition(".")[0]
    if program.is_module and not (top and (top in sys.modules or importlib.util.find_spec(top))):
        raise InputError(f"there is no module named {program.target!r}")


def run(program: Program) -> None:
    if program.is_module:
        runpy.run_module(program.target, run_name="__main__", alter_sys=True)
    elif os.path.isdir(program.target) or zipfile.is_zipfile(program.target):
        runpy.run_path(program.target, run_name="__main__")
    else:
        # Not runpy, which takes `__main__` away again while threads and exit handlers need it.
        execute(program.target, "__main__")


def execute(path: str, name: str) -> ModuleType:
    """Run a source file as the module `name`."""
    path = os.path.abspath(path)
    loader = importlib.machinery.SourceFileLoader(name, path)
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))
    return module


def show_failure(error: BaseException) -> None:
    """Print the traceback that Python would: from the script's own first frame."""
    frames = error.__traceback__
    while frames is not None and (
        frames.tb_frame.f_code.co_filename.startswith(_OWN_FOLDER)
        or frames.tb_frame.f_globals is vars(runpy)
    ):
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)


def describe_failure(error: BaseException) -> str | None:
    """What a report says of the exception that ended a script. None for a clean exit."""
    if not isinstance(error, SystemExit):
        return "".join(traceback.format_exception_only(error)).strip()
    if error.code in (None, 0):
        return None
    if isinstance(error.code, int):
        return f"The script exited with status {error.code}."
    return f"The script exited: {error.code}"
