"""Hugging Face models, unedited, against the CPU. They are tiny and random: nothing is fetched."""

import copy

import torch
from torch.utils._pytree import tree_map_only

import opshim
from coverage_reports.models import MODELS
from tests.support import require


def build(name):
    require(MODELS[name].library.replace("-", "_"))
    torch.manual_seed(0)
    model, inputs = MODELS[name].build()
    return model.eval(), inputs  # Dropout need not draw the CPU's numbers.


def train(model, inputs, device):
    model = copy.deepcopy(model).to(device)
    inputs = tree_map_only(torch.Tensor, lambda x: x.to(device), inputs)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.detach().cpu())
    return losses, {n: p.grad.cpu() for n, p in model.named_parameters() if p.grad is not None}


def check_training(name, device):
    check_gradients(*build(name), device)


def check_gradients(model, inputs, device):
    expected = train(model, inputs, "cpu")
    with opshim.patch(report=False):
        actual = train(model, inputs, device)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def check_generation(name, device, **search):
    model, inputs = build(name)
    del inputs["labels"]
    model.generation_config.begin_suppress_tokens = None

    def generate(where):
        torch.manual_seed(0)
        moved = {key: value.to(where) for key, value in inputs.items()}
        return model.to(where).generate(**moved, max_new_tokens=5, **search).tolist()

    expected = generate("cpu")
    with opshim.patch(report=False):
        assert generate(device) == expected
