"""One-line programs, each rewritten from a kind of public bug report."""

import csv
import importlib.util
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opshim


def read_cases(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


CASES = read_cases(Path(__file__).with_name("field-cases.tsv"))

#: Their ops draw random numbers themselves, so a backend with its own generator gives others.
RANDOM = ("multinomial", "rrelu", "Generator")


class SameDraws:
    """`torch`, with inputs drawn on the CPU: a backend may have a generator of its own."""

    def __getattr__(self, name):
        found = getattr(torch, name)
        if name not in ("rand", "randn"):
            return found

        def draw(*args, device="cpu", requires_grad=False, **kwargs):
            if "generator" in kwargs:
                return found(*args, device=device, **kwargs)
            return found(*args, **kwargs).to(device).requires_grad_(requires_grad)

        return draw


def result_of(snippet, device):
    torch.manual_seed(0)
    scope = {"torch": SameDraws(), "nn": nn, "F": F, "d": device}
    exec(snippet, scope)
    return scope["r"]


def draws_on_the_cpu(device):
    torch.manual_seed(0)
    return torch.equal(torch.rand(4, device=device).cpu(), torch.manual_seed(0) and torch.rand(4))


def runnable(case):
    return "torchvision" not in case["snippet"] or importlib.util.find_spec("torchvision")


@pytest.mark.parametrize("trace", [True, False], ids=["traced", "untraced"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["op"])
def test_field_case(device, case, trace):
    check_case(case, device, trace)


def check_case(case, device, trace):
    if not runnable(case):
        pytest.skip("torchvision has no build for this torch here")
    expected = result_of(case["snippet"], torch.device("cpu"))
    with opshim.patch(report=False, trace=trace):
        got = result_of(case["snippet"], device)
        same_stream = draws_on_the_cpu(device)
        if isinstance(got, str):
            assert " ".join(got.split()).replace(f", device='{device}'", "") == " ".join(
                expected.split()
            )
            return
        got = [t.detach().cpu() for t in (got if isinstance(got, list) else [got])]
    expected = [t.detach() for t in (expected if isinstance(expected, list) else [expected])]
    if any(word in case["snippet"] for word in RANDOM) and not same_stream:
        assert [(t.shape, t.dtype) for t in got] == [(t.shape, t.dtype) for t in expected]
    else:
        torch.testing.assert_close(got, expected)
