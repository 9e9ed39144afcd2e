import pytest
import torch

from tests.opaque import backend
from tests.support import unavailable


# For every test, since autograd counts its devices at the first backward, even one on the CPU.
@pytest.fixture(scope="session", autouse=True)
def device():
    if not torch.__version__.startswith("2.4."):
        unavailable("this backend is written for torch 2.4: run .ci/opaque")
    return backend.load()
