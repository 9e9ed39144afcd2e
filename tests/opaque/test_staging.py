"""Staging through OpenCL on the oldest torch, with tensors that have no storage."""

import torch
from torch.nn import functional as F

import opshim
from tests.support import rows


def test_forced_ops_are_staged_both_ways(device, opencl_runtime):
    def run(where, seed):
        torch.manual_seed(seed)
        image, weight = (torch.randn(n, 3, 5, 5).to(where).requires_grad_() for n in (2, 4))
        y = F.conv2d(image, weight, padding=1).flatten(1)
        y = (y @ y.t() / 100).softmax(0)
        return [t.cpu() for t in (y, *torch.autograd.grad(y, (image, weight), y.detach()))]

    names = ("mm", "_softmax", "convolution_overrideable", "convolution_backward_overrideable")
    with opshim.patch(report=False, force=dict.fromkeys(names, "opencl")) as session:
        results = [run(device, seed) for seed in range(3)]
    torch.testing.assert_close(results, [run("cpu", seed) for seed in range(3)])
    staged = rows(session.report, route="opencl")
    assert len(staged) == len(names) and all(row.bytes_copied for row in staged)
