"""torchvision's ops on the OpenCL device. It needs a torchvision built for the installed torch."""

import pytest
import torch

from tests.opencl.parity import as_on_a_gpu, cases, check, normal
from tests.support import run_python

ops = pytest.importorskip("torchvision.ops")


def boxes(count, reach):
    """Some stick out of the image, and some are turned inside out."""
    corners = torch.rand(count, 2) * reach - 3
    return torch.cat([corners, corners + torch.rand(count, 2) * 14 - 1], 1)


def rois():
    return torch.cat([torch.randint(2, (12, 1)), boxes(12, 22)], 1)


def pooled(x, rois):
    rois = rois.detach()
    return [
        ops.roi_align(x, rois, (3, 2), 0.5, 2),
        ops.roi_align(x.mT, rois, 2, 1.0, -1, aligned=True),
        ops.roi_align(x, rois[:0], 2),
        ops.roi_pool(x, rois, (3, 2), 0.5),
    ]


@cases(
    regions=(pooled, normal(2, 11, 9, 10), rois),
    deformed=(
        lambda x, offset, w, b, m: ops.deform_conv2d(
            x, offset * 2, w, b, (2, 1), (1, 0), (1, 2), m
        ),
        *(normal(2, 6, 7, 6), normal(2, 36, 4, 4), normal(4, 3, 3, 2), normal(4)),
        normal(2, 18, 4, 4),
    ),
    # Training starts with no offsets, where every sample lies on a pixel or on the padding.
    undeformed=(
        lambda x, offset, w: ops.deform_conv2d(x, offset, w, padding=1),
        *(normal(1, 2, 4, 5), lambda: torch.zeros(1, 18, 4, 5), normal(3, 2, 3, 3)),
    ),
)
def test_values_and_gradients(device, case):
    def leaves(x, *others):
        results = case[0](x, *others)
        return [*results, others[0] * 1] if isinstance(results, list) else results

    check(device, leaves, *case[1:])
    with as_on_a_gpu():
        check(device, leaves, *case[1:])


@pytest.mark.parametrize("count", [0, 1, 256, 700])
def test_nms(device, count):
    def kept(boxes, scores):
        return [ops.nms(boxes.round(), scores.round(decimals=1), t) for t in (0.2, 0.5)]

    check(device, kept, lambda: boxes(count, 60), normal(count), grad=False)


@pytest.mark.parametrize("pool", [ops.roi_align, ops.roi_pool])
def test_a_box_in_no_image_raises(device, pool):
    x, box = torch.ones(2, 1, 4, 4).to(device), torch.tensor([[2.0, 0, 0, 3, 3]]).to(device)
    with pytest.raises(IndexError, match="index 2 is out of bounds for size 2"):
        pool(x, box, 2).cpu()


PROGRAM = """
import torch, opshim

device = opshim.device("opencl")
with opshim.patch(report=False) as session:
    from torchvision import ops

    x = torch.ones(1, 1, 4, 4, device=device, requires_grad=True)
    ops.roi_align(x, [torch.tensor([[0.0, 0, 3, 3]], device=device)], 2).sum().backward()
assert abs(x.grad.sum().item() - 4) < 1e-5
assert not [row.op for row in session.report.ops if row.route == "cpu"]
ops.nms(torch.ones(1, 4, device=device), torch.ones(1, device=device), 0.5)
"""


@pytest.mark.slow
def test_torchvision_may_be_imported_after_the_device():
    done = run_python(PROGRAM)
    assert done.returncode == 0, done.stderr
