"""Calls, on the CPU, of the decomposed ops that no float32 OpInfo sample reaches."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opshim._torch.ops import lookup
from opshim.impls.decompositions import mps, products, recurrent

aten = torch.ops.aten


def _call(name: str, *args: Any, **kwargs: Any) -> None:
    """Calls the op if this release of torch has it."""
    if op := lookup(f"aten::{name}"):
        op(*args, **kwargs)


def _lists(count: int) -> list[list[Tensor]]:
    return [[torch.rand(3, 5), torch.rand(7)] for _ in range(count)]


def _optimizer_steps(flag: bool, overload: str, **shared: Any) -> None:
    shared |= {"maximize": flag, "weight_decay": 0.1 * flag}
    steps = [torch.tensor(1.0), torch.tensor(300.0)]
    adam = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": flag, **shared}
    for name in ("_fused_adam_", "_fused_adamw_"):
        _call(name + overload, *_lists(4), _lists(1)[0] if flag else [], steps, **adam)
    sgd = {"momentum": 0.9, "dampening": 0.1, "nesterov": flag, "is_first_step": not flag}
    _call("_fused_sgd_" + overload, *_lists(3), **sgd, **shared)
    _call("_fused_adagrad_" + overload, *_lists(3), steps, lr_decay=0.1, eps=1e-10, **shared)


def _gradient_scaling(overflows: bool) -> None:
    found, (grads,) = torch.zeros(1), _lists(1)
    grads[1][2] = torch.inf if overflows else 1
    _call("_amp_foreach_non_finite_check_and_unscale_", grads, found, torch.tensor([0.5]))
    for scale, streak in ((8.0, 0), (8.0, 1), (3e38, 1)):
        tracker = torch.tensor([streak], dtype=torch.int32)
        _call("_amp_update_scale_", torch.tensor([scale]), tracker, found, 2.0, 0.5, 2)


def _integers() -> None:
    x = torch.randint(-50, 50, (4, 10))
    for shift in (0, 5):
        for name in ("__lshift__.Scalar", "__rshift__.Scalar"):
            _call(name, x, shift)
        for name in ("bitwise_left_shift.Tensor", "bitwise_right_shift.Tensor"):
            _call(name, x, torch.tensor(shift))
    for weights in (None, torch.rand(10)):
        torch.bincount(x[0].abs(), weights, 3)
    for tests in (x[0], x[1:], 3):
        torch.isin(x, tests, invert=True)
    torch.isin(3, x)
    torch.remainder(7, x | 1)
    torch.tril_indices(3, 4, -1)
    torch.triu_indices(4, 3, 1, dtype=torch.int32)
    torch.searchsorted(x[0].sort().values, 2.5)
    torch.bucketize(3, x[0].sort().values, right=True)
    x.to(torch.uint8).sum(1)
    aten._unique(x, True, True)


def _resizing() -> None:
    """Sizes and scales at which the choice of a neighbour hangs on rounding."""
    targets: list[dict[str, Any]] = [{"size": size} for size in ((7, 50), (37, 3), (111, 29))]
    targets += [{"scale_factor": scale} for scale in (0.3, 1.7, (2.0, 1 / 3))]
    modes: list[dict[str, Any]] = [{"mode": "nearest"}, {"mode": "nearest-exact"}]
    for mode, corners, antialias in itertools.product(
        ("bilinear", "bicubic"), *[(False, True)] * 2
    ):
        modes.append({"mode": mode, "align_corners": corners, "antialias": antialias})
    for target, settings in itertools.product(targets, modes):
        image = torch.rand(1, 2, 37, 30, requires_grad=True)
        resized = torch.nn.functional.interpolate(image, **target, **settings)
        resized.backward(torch.rand_like(resized))


def run_all() -> None:
    for flag in (False, True):
        _optimizer_steps(flag, "", lr=0.01)
        scaling = {"grad_scale": torch.tensor([4.0]), "found_inf": torch.tensor([float(flag)])}
        _optimizer_steps(not flag, ".tensor_lr", lr=torch.tensor(0.01), **scaling)
        _gradient_scaling(flag)
    _integers()
    _resizing()
    for dim, shape in ((0, (3, 1, 1)), (2, (1, 1, 5))):
        v, g = torch.randn(3, 4, 5, requires_grad=True), torch.randn(shape, requires_grad=True)
        aten._weight_norm_interface(v, g, dim)[0].backward(torch.randn(3, 4, 5))
    for padding in ("reflect", "replicate"):
        volume = torch.randn(2, 3, 4, 5, requires_grad=True)
        torch.nn.functional.pad(volume, (1, 2, -1, 3, 2, 0), padding).square().sum().backward()
    x = torch.randn(4, 6)
    torch.normal(1.0, x.abs())
    for reduce, source in itertools.product(("add", "multiply"), (x + 1, 1.5)):
        aten.scatter(x, 1, torch.tensor([[0, 2, 2], [5, 5, 5]]), source, reduce=reduce)
    for gelu in (False, True):
        aten._addmm_activation(x[0, :4], x, x.t(), use_gelu=gelu)
    aten.norm(x, 3, [1], True)
    aten.norm(x, None, [], False, dtype=torch.float32)
    indices, offsets = torch.tensor([3, 1, 1, 0, 2]), torch.tensor([0, 2, 2])
    for mode, shares in ((0, torch.rand(5)), (1, None)):
        settings = (False, mode, False, shares, False, 1)
        aten._embedding_bag_forward_only(x, indices, offsets, *settings)
        y, bags, *sizes = aten._embedding_bag(x, indices, offsets, *settings)
        aten._embedding_bag_dense_backward(y, indices, bags, *sizes, 4, False, mode, shares, 1)
        aten._embedding_bag_backward(y, indices, offsets, bags, *sizes, 4, *settings[:4], 1)
        aten._embedding_bag_per_sample_weights_backward(y, x, indices, offsets, bags, 0, 1)
    aten.embedding_renorm(x, torch.tensor([[0, 2], [2, 3]]), 2.0, 2.0)


def without_cpu_kernel() -> dict[str, Callable[[], Any]]:
    """Calls of the decompositions that the CPU has no kernel to compare with, by op name."""
    state, three, four, five = (torch.rand(2, 3 * gates) for gates in (1, 3, 4, 5))
    square, wanted = torch.rand(3, 3), [True] * 3
    image = torch.rand(1, 2, 3, 3)
    return {
        "aten::_scaled_dot_product_attention_math_for_mps": lambda: mps.attention(*[image] * 3),
        "aten::max_pool2d_backward": lambda: mps.max_pool2d_backward(image, image, [1, 1]),
        "aten::linear_backward": lambda: products.linear_backward(state, state, square, wanted),
        "aten::matmul_backward": lambda: products.matmul_backward(state, state, square, wanted),
        "aten::_thnn_fused_lstm_cell": lambda: recurrent.lstm_cell(four, four, state),
        "aten::_thnn_fused_lstm_cell_backward_impl": lambda: recurrent.lstm_cell_backward(
            state, state, state, state, four, True
        ),
        "aten::_thnn_fused_gru_cell": lambda: recurrent.gru_cell(three, three, state),
        "aten::_thnn_fused_gru_cell_backward": lambda: recurrent.gru_cell_backward(
            state, five, True
        ),
    }
