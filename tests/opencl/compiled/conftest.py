import warnings

import pytest
import torch

import opshim


@pytest.fixture
def session():
    with opshim.patch(report=False) as opened:
        yield opened


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    """A frame that fell back to eager would pass every comparison, so that is an error here."""
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torch.compile")
        yield
