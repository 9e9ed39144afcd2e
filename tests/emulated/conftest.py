import pytest

import opshim


@pytest.fixture(scope="session", autouse=True)
def _before_any_backward():
    # Autograd counts its devices at the first backward, even one on the CPU.
    opshim.emulate("directml")


@pytest.fixture
def device():
    return opshim.emulate("directml")
