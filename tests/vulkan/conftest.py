import pytest

import opshim
from tests.support import unavailable


# For every test, since autograd counts its devices at the first backward, even one on the CPU.
@pytest.fixture(scope="session", autouse=True)
def device():
    try:
        return opshim.device("vulkan")
    except opshim.DeviceError as error:
        return unavailable(str(error))
