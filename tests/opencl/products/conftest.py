"""Fixtures that steer a product into code which this device would not choose."""

import dataclasses

import pytest

from opshim.impls.opencl.products import tuning
from opshim.impls.opencl.products.contraction import Schedule
from opshim.impls.opencl.runtime import api, vendors


@pytest.fixture(autouse=True)
def fresh_plans(device):
    api.forget_plans()
    yield
    api.forget_plans()


@pytest.fixture
def use(monkeypatch):
    """Runs every product with one schedule, whatever the device would choose."""

    def choose(tile, splits=1):
        def only(work, limits):
            return [Schedule(tile, 1 if work.triangle else splits)]

        monkeypatch.setattr(tuning, "candidates", only)
        api.forget_plans()

    return choose


@pytest.fixture
def as_gpu(monkeypatch):
    """Makes these modules decide as they would on a GPU."""

    def pretend(*modules):
        limits = dataclasses.replace(api.limits(), is_cpu=False, family=vendors.NVIDIA)
        for module in modules:
            monkeypatch.setattr(module, "limits", lambda: limits)

    return pretend
