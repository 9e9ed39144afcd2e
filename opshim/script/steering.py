"""Everything that brings an unedited script to the chosen device, installed together."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from opshim._torch.dispatcher import private_device_type
from opshim.backends import live
from opshim.devices import discovery
from opshim.script import libraries, namespaces, packages, parallel
from opshim.script import redirect as redirection
from opshim.script.adoption import Adoption
from opshim.session.patching import Session, patch


def steer(stack: ExitStack, device: torch.device) -> Adoption | None:
    """Until `stack` is closed, code that names any accelerator, or none, runs on `device`."""
    mapping = _redirect_names(stack, device)
    return None if device.type == "cpu" else Adoption(stack, mapping)


@contextmanager
def redirect(device: torch.device | str | None = None, **options: Any) -> Iterator[Session]:
    """`patch(**options)`, inside which code that names any accelerator gets `device`.

    `device` is a device or a backend's name. By default it is that of `opshim.device()`.
    """
    if not (isinstance(device, torch.device) and device.type == private_device_type()):
        device = discovery.device(device)
    with patch(**options) as session, ExitStack() as stack:
        _redirect_names(stack, device)
        yield session


def _redirect_names(stack: ExitStack, device: torch.device) -> redirection.Redirect:
    name = ("" if device.type == "cpu" else live.backend_of(device).device_name) or str(device)
    mapping = redirection.Redirect(device)
    redirection.install(stack, mapping)
    namespaces.install(stack, mapping)
    packages.install(stack, mapping, name)
    libraries.install(stack, device)
    if device.type != "cuda":
        parallel.install(stack, device)
    return mapping
