"""Auditing a file that only defines a model."""

import ast
import inspect
import os
import re
import sys
from collections.abc import Iterator
from functools import reduce
from importlib import import_module
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from opshim._base.errors import InputError
from opshim.script import program
from opshim.script.job import InputSpec, Program, computed_anything
from opshim.script.process import Process
from opshim.session.auditing import train, unfit

_EXAMPLE = "--input 8x3x224x224"
_IMPORT = re.compile(r"^[ \t]*(?:from|import)[ \t]+(\.*)(\w*)", re.MULTILINE)


class UsageError(InputError):
    """The command's arguments do not fit the file. The file's own InputErrors are its failures."""


def audit(what: Program, process: Process) -> None:
    inputs = tuple(map(_make_input, what.inputs))
    module = _import(Path(what.target).resolve())
    model = _named_model(module, what) if what.model else _only_model(module, what.target)
    if error := unfit(model.forward, *inputs):
        raise UsageError(
            f"{type(model).__name__}.forward does not take {len(inputs)} input(s): {error}. "
            "Give one --input for each argument"
        )
    assert process.limit is not None and process.job.steps is not None
    process.limit.lift()
    if process.adoption is not None:
        process.adoption.begin()  # A model written for the CPU may make CPU tensors in forward.
    train(model, inputs, {}, process.device, steps=process.job.steps)


def require_inputs(what: Program, process: Process) -> None:
    """After a file has run as a script: refuse it if all it did was to define a model."""
    classes = _classes_in(sys.modules["__main__"])
    if classes and not any(map(computed_anything, [process.report(), *process.job.reports()])):
        raise UsageError(
            f"{what.target} defines {', '.join(c.__name__ for c in classes)} but ran nothing on "
            f"the device: give the shape of its input, as in {_EXAMPLE}"
        )


def _import(path: Path) -> ModuleType:
    """The file as a module: as a part of the packages around it, so far as it uses them."""
    folders = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents))
    depth = _packages_used(path, folders)
    if folders:
        sys.path.insert(0, str(folders[max(depth, 1) - 1].parent))
    # It may name its neighbours from the project's root.
    sys.path += [os.getcwd(), *(str(folder.parent) for folder in folders)]
    names = [folder.name for folder in reversed(folders[:depth])]
    if names and all(map(str.isidentifier, [*names, path.stem])) and names[0] not in sys.modules:
        return import_module(".".join([*names, path.stem]).removesuffix(".__init__"))
    return program.execute(str(path), f"{path.stem}_" if path.stem in sys.modules else path.stem)


def _packages_used(path: Path, folders: list[Path]) -> int:
    """How many of the enclosing packages, from the innermost, the code reaches by its imports.

    Many a project's root has an `__init__.py` that nothing imports, and that no longer works.
    """
    depth, files = 0, [path]
    while depth < len(folders):
        reached = {package for file in files for package in _imported_folders(file, folders)}
        needed = max((n for n, folder in enumerate(folders, 1) if folder in reached), default=0)
        if needed <= depth:
            break
        depth = needed
        files = list(folders[depth - 1].rglob("*.py")) if depth < len(folders) else []
    return depth


def _imported_folders(file: Path, folders: list[Path]) -> Iterator[Path]:
    source = file.read_text(encoding="utf-8-sig", errors="replace") if file.is_file() else ""
    for dots, name in _IMPORT.findall(source):
        if dots:
            yield from file.parents[len(dots) - 1 : len(dots)]
        else:
            yield from [folder for folder in folders if folder.name == name][:1]


def _make_input(spec: InputSpec) -> Tensor:
    dtype = getattr(torch, spec.dtype, None)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"torch has no dtype {spec.dtype!r}: try float32, int64 or bool")
    generator = torch.Generator().manual_seed(0)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.rand(spec.shape, generator=generator).to(dtype)
    # Zeros and ones are valid token ids, class labels and masks for any model.
    return torch.randint(2, spec.shape, generator=generator).to(dtype)


def _classes_in(module: ModuleType) -> list[type]:
    values = {id(value): value for value in vars(module).values()}.values()
    classes = [value for value in values if isinstance(value, type)]
    return [c for c in classes if issubclass(c, nn.Module) and c.__module__ == module.__name__]


def _named_model(module: ModuleType, what: Program) -> nn.Module:
    """`Name` is an instance, a class or a function; `Name(3, wide=True)` passes literals."""
    name, args, kwargs = _parse_call(what.model or "")
    try:
        found = reduce(getattr, name.split("."), module)
    except AttributeError:
        choices = ", ".join(c.__name__ for c in _classes_in(module)) or "no model"
        raise UsageError(f"{what.target} has no {name!r}: it defines {choices}") from None
    if callable(found) and not isinstance(found, nn.Module):
        if problem := unfit(found, *args, **kwargs):
            raise UsageError(
                f'cannot call {name}: {problem}. Pass arguments as in "{what.target}:{name}(10)"'
            )
        found = found(*args, **kwargs)
    if not isinstance(found, nn.Module):
        raise UsageError(f"{name} gives a {type(found).__name__}, not a torch.nn.Module")
    return found


def _parse_call(text: str) -> tuple[str, list[Any], dict[str, Any]]:
    try:
        node = ast.parse(text.strip(), mode="eval").body
        if not isinstance(node, ast.Call):
            return ast.unparse(node), [], {}
        kwargs = {str(k.arg): ast.literal_eval(k.value) for k in node.keywords}
        return ast.unparse(node.func), [ast.literal_eval(arg) for arg in node.args], kwargs
    except (SyntaxError, ValueError):
        raise UsageError(f"{text!r} is neither a name nor a call with literal arguments") from None


def _only_model(module: ModuleType, path: str) -> nn.Module:
    """The one model that is not a part of another: an instance if the file makes one."""
    instances = {k: v for k, v in vars(module).items() if isinstance(v, nn.Module)}
    parts = {id(part) for model in instances.values() for part in list(model.modules())[1:]}
    names = [
        name
        for name, model in instances.items()
        # A loss is a module too.
        if id(model) not in parts and next(model.parameters(), None) is not None
    ]
    if not names:
        classes = _classes_in(module)
        used = {name for c in classes for name in _names_used_by(c)}
        names = [c.__name__ for c in classes if c.__name__ not in used]
    if not names:
        raise UsageError(f"{path} defines no model: name a function that builds one, {path}:NAME")
    if len(names) > 1:
        raise UsageError(
            f"{path} defines several models ({', '.join(names)}): choose one, as {path}:{names[-1]}"
        )
    return _named_model(module, Program(path, model=names[0]))


def _names_used_by(cls: type) -> set[str]:
    """The names that a class derives from or mentions in its methods, other than its own."""
    names = {base.__name__ for base in cls.__mro__}
    codes = [value.__code__ for value in vars(cls).values() if inspect.isfunction(value)]
    while codes:
        code = codes.pop()
        names.update(code.co_names)
        codes += filter(inspect.iscode, code.co_consts)
    return names - {cls.__name__}
