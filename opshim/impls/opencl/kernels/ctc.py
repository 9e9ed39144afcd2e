"""The CTC loss. Its lengths differ from batch to batch, so no launch plan is kept."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opshim.impls.opencl.codegen.folds import group_size
from opshim.impls.opencl.kernels._checks import expect, expect_floats
from opshim.impls.opencl.runtime.api import (
    aten,
    effort_of,
    empty,
    index_errors,
    kernel,
    program,
    shrinking,
    to_device,
)

Lengths = Sequence[int] | Tensor


def _listed(lengths: Lengths) -> list[int]:
    if not isinstance(lengths, Tensor):
        return list(lengths)
    expect(not lengths.is_floating_point(), "whole lengths")
    return lengths.reshape(-1).tolist()


class _Batch:
    def __init__(
        self, scores: Tensor, labels: Tensor, frames: Lengths, counts: Lengths, blank: int
    ) -> None:
        expect_floats(scores)
        expect(scores.element_size() >= 4, "float32 or float64")
        expect(scores.dim() == 3 and scores.numel(), "scores by frame, sample and class")
        expect(labels.dtype in (torch.int64, torch.int32), "whole labels")
        longest, batch, classes = scores.shape
        frames, counts = _listed(frames), _listed(counts)
        expect(len(frames) == len(counts) == batch, "two lengths for each sample")
        expect(min(*frames, *counts) >= 0 and max(frames) <= longest, "lengths in range")
        expect(0 <= blank < classes, "a blank among the classes")
        if labels.dim() == 1:
            expect(labels.numel() == sum(counts), "as many labels as the lengths add up to")
            starts = list(itertools.accumulate(counts[:-1], initial=0))
        else:
            fits = labels.dim() == 2 and labels.shape[0] == batch
            expect(fits and labels.shape[1] >= max(counts), "a row of labels for each sample")
            starts = [sample * labels.shape[1] for sample in range(batch)]
        rows = list(zip(frames, counts, starts, strict=True))
        plan = to_device(torch.tensor(rows, dtype=torch.int32, device="cpu"))
        self.dtype, self.shape = scores.dtype, (batch, longest, 2 * max(counts) + 1)
        self.tensors = scores.contiguous(), to_device(labels).long().contiguous(), plan
        self.sizes = batch, classes, longest, self.shape[2], blank
        self.program = program("kernels/ctc.cl", T=scores.dtype)

    @shrinking
    def sweep(self, backwards: bool) -> tuple[Tensor, Tensor]:
        losses = empty(self.shape[:1], self.dtype)
        paths = empty(self.shape, self.dtype).fill_(-math.inf)
        arguments = *self.tensors, paths, losses, *self.sizes, backwards
        errors = index_errors("ctc_loss (a target)")
        (samples, frames, states), group = self.shape, group_size()
        effort = effort_of(group, 8 * frames * -(-states // group))
        self.program.launch("sweep", samples, group, *arguments, errors, effort=effort)
        return losses, paths


@kernel(aten._ctc_loss.default, aten._ctc_loss.Tensor, replay=False)
def ctc_loss(
    scores: Tensor,
    labels: Tensor,
    frames: Lengths,
    counts: Lengths,
    blank: int = 0,
    zero_infinity: bool = False,
) -> tuple[Tensor, Tensor]:
    return _Batch(scores, labels, frames, counts, blank).sweep(backwards=False)


@kernel(aten._ctc_loss_backward.default, aten._ctc_loss_backward.Tensor, replay=False)
def ctc_loss_backward(
    grad: Tensor,
    scores: Tensor,
    labels: Tensor,
    frames: Lengths,
    counts: Lengths,
    losses: Tensor,
    alpha: Tensor,
    blank: int,
    zero_infinity: bool = False,
) -> Tensor:
    expect_floats(scores, grad, losses, alpha)
    batch = _Batch(scores, labels, frames, counts, blank)
    fits = alpha.shape == batch.shape and grad.shape == losses.shape == batch.shape[:1]
    expect(fits, "the results of the forward pass")
    _, beta = batch.sweep(backwards=True)
    out = empty(scores.shape, scores.dtype)
    saved = (t.contiguous() for t in (alpha, beta, losses, grad))
    arguments = *batch.tensors, *saved, out, *batch.sizes, zero_infinity
    batch.program.each("gradient", out.numel(), *arguments, steps=batch.shape[2])
    return out
