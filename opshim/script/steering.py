"""Everything that brings an unedited script to the chosen device, installed together."""

from contextlib import ExitStack

import torch

from opshim.backends import live
from opshim.script import namespaces, packages, parallel, redirect
from opshim.script.adoption import Adoption


def steer(stack: ExitStack, device: torch.device) -> Adoption | None:
    """Until `stack` is closed, code that names any accelerator, or none, runs on `device`."""
    on_cpu = device.type == "cpu"
    name = ("" if on_cpu else live.backend_of(device).device_name) or str(device)
    mapping = redirect.Redirect(device)
    redirect.install(stack, mapping)
    namespaces.install(stack, mapping, name)
    packages.install(stack, mapping, name)
    if device.type != "cuda":
        parallel.install(stack, device)
    return None if on_cpu else Adoption(stack, mapping)
