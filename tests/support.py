"""What the tests of every suite share."""

import copy
import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parent.parent


def unavailable(why):
    """Skip on a developer's machine. In CI, a missing backend is a failure."""
    if os.environ.get("CI"):
        pytest.fail(why, pytrace=False)
    pytest.skip(why, allow_module_level=True)


def require(module):
    try:
        return importlib.import_module(module)
    except ImportError as error:
        return unavailable(f"{module} does not import: {error}")


def run_python(*arguments, env=None, timeout=600, **options):
    """Run Python on this checkout. A first argument that is no file or option is a program."""
    arguments = [str(argument) for argument in arguments]
    first = arguments[0]
    if not first.startswith("-") and ("\n" in first or not first.endswith(".py")):
        arguments.insert(0, "-c")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    options = {"capture_output": True, "encoding": "utf-8", "errors": "replace", **options}
    env = {**os.environ, "PYTHONPATH": path, "PYTHONIOENCODING": "utf-8", **(env or {})}
    return subprocess.run([sys.executable, *arguments], env=env, timeout=timeout, **options)


def rows(report, **wanted):
    """The report's rows with these values, such as `status="missing"`."""
    return [row for row in report.ops if all(getattr(row, k) == v for k, v in wanted.items())]


def train(model, loss_of, device, steps=3):
    """The losses and last gradients of a few SGD steps on a copy of the model."""
    model = copy.deepcopy(model).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model, device)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach().cpu())
    return losses, [parameter.grad.cpu() for parameter in model.parameters()]
