"""Substitutes for the packages of the backends that were not chosen.

The real ones may be absent, and could not load anyway: a process has one slot for such a backend.
"""

import importlib.abc
import importlib.machinery
import sys
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch

from opshim._base.patches import around, insert, record, replace
from opshim.backends.registry import packages
from opshim.script.redirect import Redirect, add_move_method


def install(stack: ExitStack, redirect: Redirect, device_name: str) -> None:
    """Serve the imports. The chosen backend's package is loaded already, so it stays real."""
    finder = _Finder(stack.enter_context(ExitStack()), redirect, device_name)
    insert(stack, f"import hook for {', '.join(packages())}", sys.meta_path, finder)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, stack: ExitStack, redirect: Redirect, device_name: str) -> None:
        self._stack, self._redirect, self._device_name = stack, redirect, device_name

    def find_spec(
        self, fullname: str, path: Any = None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname not in packages():
            return None
        return importlib.machinery.ModuleSpec(fullname, self, origin="opshim")

    def exec_module(self, module: ModuleType) -> None:
        stack, redirect = self._stack, self._redirect
        own = getattr(torch, redirect.device.type, None)
        vars(module).update(
            is_available=lambda: True,
            device_count=lambda: 1,
            default_device=lambda: 0,
            current_device=lambda: 0,
            device=lambda device_id=None: redirect.device,
            device_name=lambda device_id=None: self._device_name,
            get_device_name=lambda device=None: self._device_name,
            # `patch()` keeps float64 working either way.
            has_float64_support=lambda device_id=None: True,
            gpu_memory=lambda device_id=None, mb_per_tile=1: [],
            disable_tiled_resources=lambda is_disabled: None,
            synchronize=lambda device=None: getattr(own, "synchronize", lambda: None)(),
            empty_cache=getattr(own, "empty_cache", lambda: None),
            manual_seed_all=getattr(own, "manual_seed_all", lambda seed: None),
        )
        spec = packages()[module.__name__]
        if spec.functions:
            functions = importlib.import_module(spec.functions)
            vars(module).update({name: getattr(functions, name) for name in functions.__all__})
        record(stack, f"sys.modules[{module.__name__!r}]", sys.modules.pop, module.__name__, None)
        device_type = spec.device_type
        if not hasattr(torch, device_type):
            replace(stack, torch, device_type, module)
        add_move_method(stack, redirect, device_type)
        try:
            torch.device(device_type)
        except RuntimeError:
            self._teach_torch_device(device_type)

    def _teach_torch_device(self, device_type: str) -> None:
        """Make `torch.device("ocl:0")` parse. Other names need no change to this class."""

        @around(self._stack, torch, "device")
        def device(original: Any, *args: Any, **kwargs: Any) -> torch.device:
            if str(args[0] if args else kwargs.get("type")).partition(":")[0] == device_type:
                return self._redirect.device
            return original(*args, **kwargs)
