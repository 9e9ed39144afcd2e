"""Handing a job to the Python processes that a script starts, through their environment."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from opshim._base.package import FOLDER
from opshim._base.patches import around, set_variable
from opshim._base.processes import JOB_VARIABLE
from opshim.backends import registry
from opshim.script.job import Job

#: It holds the `sitecustomize` that reads the variable's first three lines.
_STARTUP = str(Path(__file__).with_name("startup"))


def hand_over(stack: ExitStack, job: Job, packages: list[str]) -> None:
    """Until `stack` closes, each new Python that imports torch joins `job`."""
    triggers = " ".join(["torch", "opshim", *registry.packages()])
    order = json.dumps([vars(job), packages], default=os.fspath)
    set_variable(stack, JOB_VARIABLE, "\n".join([sys.prefix, str(FOLDER.parent), triggers, order]))
    set_variable(stack, "PYTHONPATH", _path_with_startup(os.environ))

    @around(stack, subprocess.Popen, "__init__")
    def start(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # Scripts often give a child a PYTHONPATH of their own.
        env = os.environ if kwargs.get("env") is None else kwargs["env"]
        if JOB_VARIABLE in env and env.get("PYTHONPATH") != _path_with_startup(env):
            kwargs["env"] = {**env, "PYTHONPATH": _path_with_startup(env)}
        original(*args, **kwargs)


def withhold(stack: ExitStack) -> None:
    """Keep from this process's children a job that it has inherited."""
    set_variable(stack, JOB_VARIABLE, None)


def inherited() -> tuple[Job, list[str]]:
    """The job in this process's environment, and the backends' packages that it has loaded."""
    fields, packages = json.loads(os.environ[JOB_VARIABLE].rpartition("\n")[2])
    return Job(**fields | {"spool": Path(fields["spool"])}), packages


def _path_with_startup(env: Mapping[str, Any]) -> str:
    others = os.fspath(env.get("PYTHONPATH", "")).split(os.pathsep)
    return os.pathsep.join([_STARTUP, *(entry for entry in others if entry not in ("", _STARTUP))])
