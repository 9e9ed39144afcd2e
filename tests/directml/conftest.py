import pytest

import opshim


# For every test, since autograd counts its devices at the first backward, even one on the CPU.
# This suite runs only by name, so a missing backend is an error and never a skip.
@pytest.fixture(scope="session", autouse=True)
def device():
    return opshim.device("directml")
