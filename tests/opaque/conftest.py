import pytest

from tests.opaque import backend


# For every test, since autograd counts its devices at the first backward, even one on the CPU.
@pytest.fixture(scope="session", autouse=True)
def device():
    return backend.load()
