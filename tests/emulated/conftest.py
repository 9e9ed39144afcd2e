import warnings

import pytest
import torch

import opshim


@pytest.fixture(scope="session", autouse=True)
def _before_any_backward():
    # Autograd counts its devices at the first backward, even one on the CPU.
    opshim.emulate("directml")


@pytest.fixture
def device():
    return opshim.emulate("directml")


@pytest.fixture
def plant(device):
    """Puts a kernel in the backend's place. It gets CPU copies, unless `raw`."""
    library = torch.library.Library("aten", "IMPL")

    def add(name, function, key="PrivateUse1", raw=False):
        def on_host(*args, **kwargs):
            hosts = [x.cpu() if isinstance(x, torch.Tensor) else x for x in args]
            return function(*hosts, **kwargs).to(device)

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            library.impl(name, function if raw else on_host, key)

    yield add
    library._destroy()
