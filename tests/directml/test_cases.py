"""One-line programs for what DirectML gets wrong, and for the errors that opshim began from."""

from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import opshim
from opshim.script.steering import steer
from tests.shared.field_cases import check_case, read_cases

pytestmark = pytest.mark.parametrize("trace", [True, False], ids=["traced", "untraced"])


@pytest.mark.parametrize(
    "case", read_cases(Path(__file__).with_name("cases.tsv")), ids=lambda case: case["op"]
)
def test_case(device, case, trace):
    check_case(case, device, trace)


def test_code_that_names_cuda_is_steered_to_the_device(device, trace):
    with opshim.patch(report=False, trace=trace), ExitStack() as stack:
        steer(stack, device)
        moved = torch.ones(2).cuda()
        assert moved.tolist() == [1, 1]
    assert moved.device == device
