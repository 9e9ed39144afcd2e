"""The OpenCL benchmark must not pass a wrong result, nor hide a missed ratio."""

import math

import pytest
import torch

from benchmarks.opencl import results

GRADIENTS = [torch.full((1000,), 5.0), torch.full((2,), 0.1)]


def figures(seconds=1.0, loss=2.0, values=GRADIENTS):
    return {
        "seconds": seconds,
        "host_seconds": seconds,
        "peak_bytes": 1 << 20,
        "losses": [2.0, loss],
        "values": values,
        "exact": GRADIENTS,
    }


@pytest.mark.parametrize(
    ("ours", "correct"),
    [
        (figures(), True),
        (figures(loss=2.1), False),
        (figures(loss=math.nan), False),
        (figures(values=[GRADIENTS[0], GRADIENTS[1] * 1.01]), False),
        (figures(values=[GRADIENTS[0], GRADIENTS[1] * math.nan]), False),
    ],
)
def test_one_wrong_loss_or_small_gradient_fails_a_workload(ours, correct):
    assert results.compare_workload("gpt", ours, figures())["correct"] is correct


@pytest.mark.parametrize(
    ("baseline", "seconds", "cells"),
    [
        ("CUDA", 1.4, "1.40× | 1.5× |"),
        ("CUDA", 1.6, "1.60× | 1.5×, missed |"),
        ("CPU", 2, "2.00× |  |"),
    ],
)
def test_targets_apply_beside_cuda_alone(baseline, seconds, cells):
    steps = {"gpt": results.compare_workload("gpt", figures(seconds), figures())}
    about = {"device": "OpenCL", "baseline": baseline, "torch": "2"}
    assert cells in results.markdown(about | {"workloads": steps, "kernels": {}, "failures": []})
