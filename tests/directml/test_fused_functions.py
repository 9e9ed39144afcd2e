"""The functions that `opshim run` offers in torch-directml's place, against the real ones."""

import inspect

import pytest
import torch
import torch_directml

from opshim._torch.arguments import map_tensors
from opshim.backends.directml import functions as directml_functions
from tests.shared.fused_functions import CALLS


def test_the_stand_in_has_every_function_with_its_signature():
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    real = dict(inspect.getmembers(torch_directml.functions, inspect.isfunction))
    assert sorted(real) == directml_functions.__all__
    for name, function in real.items():
        assert parameters(getattr(directml_functions, name)) == parameters(function)


@pytest.mark.parametrize("case", CALLS)
def test_a_stand_in_gives_the_real_result(case, device):
    name, args = case.partition(" ")[0], CALLS[case]()
    real = getattr(torch_directml, name)(*map_tensors(lambda t: t.to(device), args))
    # Scores beside a mask's -10000 keep three decimal places in float32.
    tolerance = 2e-3 if "every key" in case else 1e-4
    found = getattr(directml_functions, name)(*args)
    torch.testing.assert_close(
        found, map_tensors(torch.Tensor.cpu, real), atol=tolerance, rtol=1e-5
    )
