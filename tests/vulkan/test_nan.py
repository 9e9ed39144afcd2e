import pytest
import torch

import opshim
from tests.shared.nan import CASES, X


@pytest.mark.parametrize("name", ["atan", "atan2", "logaddexp"])
def test_a_lost_nan_is_put_back_on_the_device(device, name):
    with opshim.patch(report=False, routes=["decomposition"]):
        found = CASES[name](X.to(device)).cpu()
    torch.testing.assert_close(found, CASES[name](X), equal_nan=True)
